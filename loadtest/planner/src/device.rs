//! A device that only says how long a step would take.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use brim_meter::{PriceSource, Prices, Profile, StepTime, Work};
use brim_step::*;
use rand::SeedableRng;
use rand::rngs::StdRng;
use rand_distr::{Distribution, StandardNormal};

use crate::spec::{Loading, Spec};

/// The shares of a card's rated arithmetic and bandwidth that the roofline model takes as reachable.
const ARITHMETIC_REACHED: f64 = 0.7;
const BANDWIDTH_REACHED: f64 = 0.8;
/// Launches and small kernels, which no roofline counts.
const SECONDS_A_LAYER: f64 = 25e-6;
const GPU_STALL_SECONDS: f64 = 200e-6;
const GPU_STEP_ERROR: f64 = 0.02;
/// How long a spell of slowness lasts.
const DRIFT_SECONDS: f64 = 2.0;
/// The median size of a normal distribution's deviations.
const NORMAL_MEDIAN_DEVIATION: f64 = 0.6745;

#[derive(Clone, Debug)]
pub struct Device {
    pub model: String,
    pub handshake: Handshake,
    pub prices: Prices,
    pub nameplate_watts: Option<f64>,
    /// `None` stands for the roofline of the handshake's ceilings.
    measured: Option<StepTime>,
    stall_seconds: f64,
    step_error: f64,
    drift: f64,
}

impl Device {
    pub fn read(path: &Path) -> Result<Self> {
        let read = || Self::parse(&encoding_rs::UTF_8.decode(&std::fs::read(path)?).0);
        read().with_context(|| format!("can't use the profile {}", path.display()))
    }

    pub fn parse(json: &str) -> Result<Self> {
        let json: serde_json::Value = serde_json::from_str(json)?;
        let version = json["format_version"].as_u64().unwrap_or(0);
        ensure!(
            version <= Profile::FORMAT_VERSION.into(),
            "it has format {version}, from a later brim; this one reads up to {}",
            Profile::FORMAT_VERSION
        );
        Self::measured(serde_json::from_value(json).context("it is not what GET /profile gives")?)
    }

    pub fn measured(profile: Profile) -> Result<Self> {
        let Profile {
            capacity, shape, ..
        } = profile;
        ensure!(
            shape.pooling.is_none(),
            "its model pools; brim simulates only models that generate text"
        );
        let counts = [
            capacity.kv_blocks,
            capacity.window_blocks.max(1),
            capacity.states.max(1),
            capacity.step_tokens,
            capacity.step_sequences,
            shape.context,
            shape.vocabulary,
            shape.window.unwrap_or(1),
        ];
        let sizes = [
            (shape.layers, 1 << 10),
            (shape.hidden, 1 << 16),
            (shape.intermediate, 1 << 18),
            (shape.heads, 1 << 10),
            (shape.kv_heads, 1 << 10),
            (shape.head_size, 1 << 10),
            (shape.weight_bytes, 4),
        ];
        ensure!(
            (counts.map(|count| (count, 1 << 24)).iter().chain(&sizes))
                .all(|(size, most)| (1..=*most).contains(size))
                && shape.has_possible_costs()
                && (shape.costs().state_bytes == 0 || capacity.states > 0),
            "its capacity or shape is impossible"
        );
        ensure!(
            shape.stored.is_none_or(|bytes| {
                [bytes.layers, bytes.head, bytes.total]
                    .iter()
                    .all(|bytes| (1..1 << 50).contains(bytes))
                    && bytes.experts <= bytes.layers
            }),
            "its shape's stored bytes are impossible"
        );
        for (key, value, least, most) in [
            ("stall_seconds", profile.stall_seconds, 0.0, 60.0),
            ("drift", profile.drift, 0.0, 10.0),
            ("step_error", profile.step_error, 0.0, 10.0),
            (
                "peaks.flops_per_second",
                profile.peaks.flops_per_second,
                1.0,
                1e21,
            ),
            (
                "peaks.bytes_per_second",
                profile.peaks.bytes_per_second,
                1.0,
                1e21,
            ),
            ("usd_per_hour", profile.usd_per_hour, 0.0, 1e18),
            ("idle_watts", profile.idle_watts, 0.0, 1e18),
            ("busy_watts", profile.busy_watts, 0.0, 1e18),
        ] {
            ensure!(
                (least..=most).contains(&value),
                "its {key} of {value} is impossible"
            );
        }
        // In a profile from before windows had a pool, the one pool served the windowed layers.
        let window_blocks = match (shape.window, capacity.window_blocks) {
            (Some(_), 0) => capacity.kv_blocks,
            (_, blocks) => blocks,
        };
        let capacity = Capacity {
            window_blocks,
            ..capacity
        };
        let kind = match profile.is_gpu {
            true => DeviceKind::Gpu {
                uuid: String::new(),
            },
            false => DeviceKind::Cpu { threads: 1 },
        };
        let device = DeviceInfo {
            name: profile.device,
            kind,
            measured: profile.peaks,
            rated: None,
            execution: Default::default(),
        };
        Ok(Self {
            model: profile.model,
            nameplate_watts: RatedCard::named(&device.name).map(|card| card.watts),
            handshake: Handshake {
                shape,
                end_tokens: Vec::new(),
                capacity,
                device,
            },
            prices: Prices::rented(
                profile.usd_per_hour,
                profile.price_source,
                [profile.idle_watts, profile.busy_watts],
            ),
            measured: Some(profile.step_seconds.for_shape(&shape)),
            stall_seconds: profile.stall_seconds,
            step_error: profile.step_error,
            drift: profile.drift,
        })
    }

    /// Gives a measured device the KV pool that `loading` asks for, if it asks for one.
    pub fn resize_pool(&mut self, loading: Loading) -> Result<()> {
        let Handshake {
            shape, capacity, ..
        } = &mut self.handshake;
        let sized_for = Capacity {
            step_sequences: capacity.step_sequences.min(loading.sequences),
            ..*capacity
        };
        *capacity = Capacity {
            step_sequences: capacity.step_sequences,
            ..loading.resize(sized_for, shape)?
        };
        Ok(())
    }

    /// Fails if the weights leave no room for a KV pool.
    pub fn roofline(card: &Spec, model: &str, shape: ModelShape) -> Result<Self> {
        Self::loaded(card, model, shape, Loading::default())
    }

    /// The roofline model of an engine that was started with those options.
    pub fn loaded(card: &Spec, model: &str, shape: ModelShape, loading: Loading) -> Result<Self> {
        let (name, mut rated) = (&card.name, card.ceilings);
        // A GPU holds every checkpoint in 16 bits, and widens int8 weights to multiply them.
        let weight_bytes = match loading.precision {
            Precision::Exact | Precision::Bf16 | Precision::Int16 => 2,
            Precision::Int8 | Precision::Int4 => 1,
            Precision::Fp8 => {
                ensure!(
                    name != "A100",
                    "engine.precision is fp8, and an A100 has no FP8 arithmetic"
                );
                if shape.stored.is_none() {
                    rated.flops_per_second *= 2.0;
                }
                1
            }
        };
        let shape = match (shape.stored, loading.precision) {
            // Weights that are in blocks stay as they are.
            (Some(_), _) => shape,
            (None, Precision::Int4) => shape.stored_in(in_four_bits(&shape)),
            (None, _) => ModelShape {
                weight_bytes,
                ..shape
            },
        };
        let pools = loading.pools(card, model, &shape)?;
        let device = DeviceInfo {
            name: name.clone(),
            kind: DeviceKind::Gpu {
                uuid: String::new(),
            },
            measured: Ceilings {
                flops_per_second: ARITHMETIC_REACHED * rated.flops_per_second,
                bytes_per_second: BANDWIDTH_REACHED * rated.bytes_per_second,
            },
            rated: Some(rated),
            execution: Default::default(),
        };
        let capacity = Capacity {
            step_tokens: 1 << 16,
            step_sequences: 4096,
            ..pools
        };
        Ok(Self {
            model: model.into(),
            handshake: Handshake {
                shape,
                end_tokens: Vec::new(),
                capacity,
                device,
            },
            prices: card.example_prices(),
            nameplate_watts: Some(card.watts),
            measured: None,
            stall_seconds: GPU_STALL_SECONDS,
            step_error: GPU_STEP_ERROR,
            drift: 0.0,
        })
    }

    /// A card that is running the model, so it fits, though perhaps only because it is quantised.
    pub fn running(card: Spec, model: &str, shape: ModelShape) -> Result<Self> {
        Self::roofline(&card, model, shape).or_else(|_| {
            let memory_bytes = card.memory_bytes + 2.0 * shape.layer_weights() as f64;
            Self::roofline(
                &Spec {
                    memory_bytes,
                    ..card
                },
                model,
                shape,
            )
        })
    }

    /// From the prices and power of one device to those of `count`.
    pub fn pay_for(&mut self, count: f64) {
        let Prices {
            usd_per_hour,
            host_watts,
            idle_watts,
            busy_watts,
            ..
        } = &mut self.prices;
        for each in [usd_per_hour, host_watts, idle_watts, busy_watts] {
            *each *= count;
        }
    }

    pub fn set_price(&mut self, usd_per_hour: f64) {
        self.prices = Prices::rented(
            usd_per_hour,
            PriceSource::Configured,
            [self.prices.idle_watts, self.prices.busy_watts],
        );
    }

    /// Where its figures come from, in words that go wherever they are shown.
    pub fn basis(&self) -> &'static str {
        match self.measured {
            Some(_) => "measured profile",
            None => "roofline model",
        }
    }

    pub fn is_measured(&self) -> bool {
        self.measured.is_some()
    }

    /// A profile's step times hold for one shape of model only. The context and the window limit
    /// the work in a step, and not how long that work takes.
    pub fn check_model(&self, model: &str, shape: ModelShape) -> Result<()> {
        let own = self.handshake.shape;
        ensure!(
            own.has_dimensions_of(&ModelShape {
                context: own.context,
                window: own.window,
                ..shape
            }),
            "the profile was measured with {}, which has another shape than {model}",
            self.model
        );
        Ok(())
    }

    pub fn is_gpu(&self) -> bool {
        matches!(self.handshake.device.kind, DeviceKind::Gpu { .. })
    }

    pub fn step_seconds(&self, work: Work) -> f64 {
        if let Some(measured) = &self.measured {
            return measured.predict(work);
        }
        let (shape, peaks) = (&self.handshake.shape, self.handshake.device.measured);
        let roofline = |flops: u64, bytes: u64| {
            f64::max(
                flops as f64 / peaks.flops_per_second,
                bytes as f64 / peaks.bytes_per_second,
            )
        };
        // The matrices and attention are separate kernels, so each has its own knee.
        let matrices = work.matrices();
        let (flops, bytes) = (matrices.flops(shape), matrices.weight_bytes(shape));
        roofline(flops, bytes)
            + roofline(work.flops(shape) - flops, work.cache_bytes(shape))
            + SECONDS_A_LAYER * shape.layers as f64
    }

    /// Without a profile, every expert is taken to be as likely as any other.
    fn experts(&self, rows: u64) -> f64 {
        let even = || StepTime::default().for_shape(&self.handshake.shape);
        (self.handshake.shape.costs().experts)
            .map_or(0.0, |_| self.measured.unwrap_or_else(even).experts(rows))
    }

    /// Steps take the time that it predicts, with its noise, and every token is zero.
    pub fn engine(&self, seed: u64) -> impl Engine {
        Virtual {
            device: self,
            noise: StdRng::seed_from_u64(seed),
            slowness: 0.0,
        }
    }
}

/// 32 weights take 16 bytes and a 16-bit scale. The embeddings and tables stay in 16 bits.
fn in_four_bits(shape: &ModelShape) -> StoredBytes {
    let [layers, head] = [shape.layer_weights(), shape.head_weights()].map(|count| count / 32 * 18);
    StoredBytes {
        experts: shape.costs().expert_weights() / 32 * 18,
        layers,
        head,
        total: layers + head + 2 * (shape.head_weights() + shape.costs().table_weights),
    }
}

struct Virtual<'a> {
    device: &'a Device,
    noise: StdRng,
    /// Where the drift stands, in standard deviations.
    slowness: f64,
}

impl Engine for Virtual<'_> {
    fn handshake(&self) -> &Handshake {
        &self.device.handshake
    }

    fn run(&mut self, step: &Step, result: &mut StepResult) -> Result<(), EngineError> {
        let work = Work::of_step(step, &self.handshake().shape);
        let spread = self.device.step_error / NORMAL_MEDIAN_DEVIATION;
        let [deviations, wander]: [f64; 2] =
            [(); 2].map(|()| StandardNormal.sample(&mut self.noise));
        let (seconds, drift) = (self.device.step_seconds(work), self.device.drift);
        let noise = (spread * deviations + drift * self.slowness
            - (spread * spread + drift * drift) / 2.0)
            .exp();
        let kept = (-seconds / DRIFT_SECONDS).exp();
        self.slowness = kept * self.slowness + (1.0 - kept * kept).sqrt() * wander;
        result.elapsed = Duration::try_from_secs_f64(seconds * noise)?;
        result.experts = self.device.experts(work.rows).round() as u64;
        result.stalled = Duration::from_secs_f64(self.device.stall_seconds);
        result
            .sampled
            .resize(work.samples as usize, Some(Sampled::default()));
        Ok(())
    }
}
