use brim_meter::Work;
use brim_planner::{Device, Loading};
use brim_step::{CARDS, ModelShape, Precision};

use crate::rig::*;

fn on(card: &str, shape: ModelShape, loading: Loading) -> anyhow::Result<Device> {
    let card = CARDS.into_iter().find(|each| each.name == card).unwrap();
    Device::loaded(&card.into(), "llama", shape, loading)
}

#[test]
fn a_cards_pool_is_what_a_server_would_leave_of_the_memory_that_its_driver_reports() {
    // 15,316 MiB of weights, 605.25 of buffers and 2,048 in reserve. A block takes 2.
    for (card, mib) in [
        ("L4", 23_034),
        ("L40S", 46_068),
        ("A100", 81_920),
        ("H100-PCIe", 81_559),
        ("H100", 81_559),
        ("H200", 143_771),
        ("B200", 183_359),
    ] {
        let device = on(card, LLAMA_8B, Loading::default()).unwrap();
        assert_eq!(
            device.handshake.capacity.kv_blocks,
            (mib - 17_970) / 2,
            "{card}"
        );
    }
}

#[test]
fn eight_bits_speed_up_decodes_and_make_room_and_only_fp8_speeds_up_prompts() {
    let at = |precision| Loading {
        precision,
        ..Loading::default()
    };
    let [exact, int8, fp8, bf16, int4] =
        Precision::ALL.map(|precision| on("H100", LLAMA_8B, at(precision)).unwrap());
    let gain = |device: &Device, rows| {
        exact.step_seconds(Work::of_rows(rows)) / device.step_seconds(Work::of_rows(rows))
    };
    assert!(gain(&int8, 1) > 1.5 && gain(&int8, 4096) == 1.0 && gain(&fp8, 4096) > 1.9);
    assert!(gain(&bf16, 1) == 1.0 && gain(&int4, 1) > 1.3 * gain(&int8, 1));
    // A file that is in blocks already keeps its size.
    let in_blocks = int4.handshake.shape;
    assert_eq!(16 * in_blocks.layer_bytes(), 9 * LLAMA_8B.layer_weights());
    let kept = on("H100", in_blocks, at(Precision::Int8)).unwrap();
    assert_eq!(kept.handshake.shape, in_blocks);

    let large = ModelShape {
        layers: 64,
        ..LLAMA_8B
    };
    assert!(
        on("L4", large, at(Precision::Int8)).is_ok()
            && on("L4", large, at(Precision::Exact)).is_err()
    );
    let error = on("A100", LLAMA_8B, at(Precision::Fp8)).unwrap_err();
    assert!(error.to_string().contains("no FP8"));
}

#[test]
fn a_pool_of_a_given_size_must_fit_and_hold_a_block() {
    let with = |mib| {
        let loading = Loading {
            kv_cache_mib: Some(mib),
            ..Loading::default()
        };
        let blocks = on("L4", LLAMA_8B, loading).map(|device| device.handshake.capacity.kv_blocks);
        blocks.map_err(|error| error.to_string())
    };
    assert_eq!(with(8), Ok(4));
    assert!(
        with(1).unwrap_err().ends_with("raise it") && with(8000).unwrap_err().ends_with("lower it")
    );
}
