use std::time::Duration;

use brim_batcher::Settings;
use brim_meter::{Tokens, Work};
use brim_planner::*;

use crate::rig::*;

/// One page for each second.
fn watch(pages: impl IntoIterator<Item = String>) -> anyhow::Result<Counted> {
    let mut watch = Watch::new("localhost:8000/v1", None)?;
    for (second, page) in (0..).zip(pages) {
        watch.take(Duration::from_secs(second), (page, None))?;
    }
    watch.finish()
}

/// After that many requests of 1,000 tokens in, 200 of them cached, and 100 out, on each of two engines.
fn vllm(requests: u64, [running, waiting]: [u64; 2], kv_usage: f64) -> String {
    let engine = |engine| {
        let labels = format!(r#"engine="{engine}",model_name="a \"b\"}} 7""#);
        format!(
            "# HELP vllm:prompt_tokens_total Tokens.\r\nvllm:prompt_tokens_total{{{labels}}} {:e}\r\n\
             vllm:prompt_tokens_created{{{labels}}} 1.7e+09\nvllm:prefix_cache_hits_total{{{labels}}} {}\n\
             vllm:generation_tokens_total{{{labels}}} {}.0 1700000000000\n\
             vllm:request_success_total{{finished_reason=\"stop\",{labels}}} {requests}\n\
             vllm:num_requests_running{{{labels}}} {running}\nvllm:num_requests_waiting{{{labels}}} {waiting}\n\
             vllm:kv_cache_usage_perc{{{labels}}} {kv_usage}\nvllm:num_preemptions_total{{{labels}}} 0\n",
            1000.0 * requests as f64,
            200 * requests,
            100 * requests,
        )
    };
    engine(0) + &engine(1)
}

#[test]
fn a_vllm_servers_flops_follow_the_formula_and_its_fault_is_named() {
    for (load, kv_usage, cause) in [
        ([2, 0], 0.1, "traffic"),
        ([2, 30], 0.1, "batch_limit"),
        ([2, 30], 0.98, "kv_pool"),
    ] {
        let counted = watch((0..=10).map(|second| vllm(500 + 2 * second, load, kv_usage))).unwrap();
        assert!(counted.warnings.is_empty(), "{:?}", counted.warnings);
        let device = Device::roofline(&brim_step::CARDS[4].into(), "llama", LLAMA_8B).unwrap();
        let json = Audit::new(counted, device, &Settings::default(), Some(3000.0), None)
            .unwrap()
            .json();
        let (measured, estimates) = (&json["measured"], &json["estimates"]);
        assert_eq!(
            ["prompt_tokens", "cached_tokens", "completion_tokens"].map(|key| &measured[key]),
            [40_000, 8000, 4000]
        );
        let formula = 40.0
            * Work::of_request(Tokens {
                prompt: 1000,
                cached: 200,
                output: 100,
            })
            .flops(&LLAMA_8B) as f64;
        assert!((estimates["useful_flops"].as_f64().unwrap() / formula - 1.0).abs() < 1e-3);
        assert!(estimates["mean_batch"] == 2.0 && json["energy_source"] == "measured");
        assert_eq!(estimates["diagnosis"]["remedies"][0]["cause"], cause);
    }
}

#[test]
fn a_restart_or_a_page_that_lacks_a_counter_corrupts_no_total() {
    let page = |requests| vllm(requests, [1, 0], 0.1);
    let started = |time, requests| format!("process_start_time_seconds {time}\n{}", page(requests));
    for (pages, restarts) in [
        (vec![page(500), page(503), page(1), page(4)], 1),
        (vec![started(10, 0), started(10, 3), started(20, 4)], 1),
        (vec![page(500), page(503), String::new(), page(507)], 0),
    ] {
        let counted = watch(pages).unwrap();
        assert_eq!(
            (counted.output_tokens, counted.restarts),
            (1400.0, restarts)
        );
    }
}

#[test]
fn the_ranks_of_one_sglang_engine_count_once() {
    let page = |requests: u64| {
        let ranks = [(0, 0), (0, 1), (1, 2), (1, 3)].map(|(dp, tp)| {
            format!("sglang_num_running_reqs{{dp_rank=\"{dp}\",tp_rank=\"{tp}\"}} 3\n")
        });
        let cached = if requests > 1 {
            "sglang_cached_tokens_total 16\n"
        } else {
            ""
        };
        format!(
            "{}sglang_prompt_tokens_total {}\nsglang_generation_tokens_total {requests}\n{cached}",
            ranks.concat(),
            50 * requests
        )
    };
    let counted = watch([1, 3].map(page)).unwrap();
    assert_eq!(
        [
            counted.running_seconds,
            counted.prompt_tokens,
            counted.cached_tokens
        ],
        [6.0, 84.0, 16.0]
    );
    assert!(counted.warnings[0].starts_with("SGLang gave no sglang:num_queue_reqs, so"));
}

#[test]
fn llama_cpp_has_no_count_of_requests_so_its_longest_stands_in() {
    let page = |requests: u64| {
        let tokens = format!(
            "llamacpp:prompt_tokens_total {}\nllamacpp:tokens_predicted_total {}\n",
            90 * requests,
            10 * requests
        );
        format!("{tokens}llamacpp:requests_processing 1\nllamacpp:n_tokens_max 99\n")
    };
    assert_eq!(watch([0, 30].map(page)).unwrap().requests, 30.0);
    for (page, words) in [
        (
            "llamacpp:requests_processing 0",
            "gave no llamacpp:prompt_tokens_total",
        ),
        ("<html>", "no metric of vLLM"),
    ] {
        assert!(
            watch([page, page].map(String::from))
                .unwrap_err()
                .to_string()
                .contains(words)
        );
    }
}

#[test]
fn long_answers_that_never_end_are_not_taken_for_idleness_or_for_one_huge_request() {
    let page = |tokens: u64| {
        format!(
            "vllm:prompt_tokens_total 9\nvllm:generation_tokens_total {tokens}\nvllm:num_requests_running 64\nvllm:request_success_total 5"
        )
    };
    assert_eq!(watch([0, 192_000].map(page)).unwrap().requests, 64.0);
    assert!(
        watch([7, 7].map(page))
            .unwrap_err()
            .to_string()
            .contains("watch for longer")
    );
}

#[test]
fn each_data_parallel_engine_is_a_device_with_its_own_batches() {
    let audit = |page: &dyn Fn(u64) -> String| {
        let counted = watch((0..=10).map(page)).unwrap();
        let device = Device::roofline(&brim_step::CARDS[4].into(), "llama", LLAMA_8B).unwrap();
        let audit = Audit::new(counted, device, &Settings::default(), None, None);
        audit.unwrap().json()["estimates"].take()
    };
    let both = |second| vllm(2 * second, [3, 0], 0.1);
    let two = audit(&both);
    let one = audit(&|second| both(second).replace(r#"engine="1""#, r#"engine="0""#));
    let ratio = |key: &str| two[key].as_f64().unwrap() / one[key].as_f64().unwrap();
    for (key, expected) in [
        ("cost", 2.0),
        ("useful_flops", 2.0),
        ("mfu", 1.0),
        ("mean_batch", 1.0),
        ("headroom", 1.0),
    ] {
        assert!((ratio(key) - expected).abs() < 1e-9, "{key}");
    }
    let half_idle = audit(&|second| {
        both(second).replace(
            r#"running{engine="1",model_name="a \"b\"} 7"} 3"#,
            r#"running{engine="1"} 0"#,
        )
    });
    assert!((half_idle["device"]["idle_seconds"].as_f64().unwrap() - 10.0).abs() < 1e-9);
}

/// As SGLang's collectors label them under priority scheduling.
fn sglang(second: u64, running: [u64; 2], steps: u64, retracted: u64) -> String {
    let [low, high] = running;
    let scheduler = |name: &str, labels: &str, value| {
        format!("sglang:{name}{{engine_type=\"unified\",{labels},tp_rank=\"0\"}} {value}\n")
    };
    let mut page = scheduler(
        "realtime_tokens_total",
        r#"mode="decode",priority="""#,
        steps,
    );
    for (priority, count) in [("", low + high), ("0", low), ("5", high)] {
        let label = format!("priority=\"{priority}\"");
        page += &scheduler("num_running_reqs", &label, count);
        page += &scheduler("num_queue_reqs", &label, 2 * count);
        for name in [
            "prompt_tokens",
            "generation_tokens",
            "cached_tokens",
            "num_requests",
        ] {
            page += &format!("sglang:{name}_total{{{label}}} {second}\n");
        }
    }
    if retracted > 0 {
        page += &scheduler("num_retracted_requests_total", r#"priority="""#, retracted);
    }
    page + &scheduler("token_usage", r#"priority="""#, 0)
}

#[test]
fn sglangs_gauges_count_once_and_its_counters_add_up_over_priorities() {
    let counted = watch((0..=4).map(|second| sglang(second, [1, 2], second, 0))).unwrap();
    assert_eq!(
        [
            counted.running_seconds,
            counted.waiting_seconds,
            counted.output_tokens
        ],
        [12.0, 24.0, 12.0]
    );
    assert!(counted.warnings.is_empty(), "{:?}", counted.warnings);
}

#[test]
fn sglang_is_busy_while_it_takes_steps_whatever_its_gauge_says() {
    let counted = watch((0..=4).map(|second| sglang(second, [0, 0], second.min(3), 0))).unwrap();
    assert_eq!([counted.busy_seconds, counted.running_seconds], [3.0, 3.0]);
    assert!(counted.warnings[0].contains("mean batch may read low"));
}

#[test]
fn sglangs_retractions_show_that_its_pool_is_full() {
    let waiting_for_kv = |each| {
        let pages = (0..=4).map(|second| sglang(second, [1, 0], second, each * second));
        watch(pages).unwrap().waiting_for_kv_seconds
    };
    assert_eq!([0, 1].map(waiting_for_kv), [0.0, 8.0]);
}

#[test]
fn an_older_vllms_cache_hits_are_scaled_from_blocks_or_left_out() {
    let pool = "vllm:cache_config_info{block_size=\"4\",num_gpu_blocks=\"9\"} 1\n";
    for (unit, pool, tokens) in [
        ("blocks", pool, 1600.0),
        ("tokens", pool, 400.0),
        ("blocks", "", 0.0),
        ("", pool, 0.0),
    ] {
        let page = |requests| {
            let page =
                vllm(requests, [0, 0], 0.1).replace("prefix_cache_hits", "gpu_prefix_cache_hits");
            format!("# HELP vllm:gpu_prefix_cache_hits_total Hits, in cached {unit}.\n{page}{pool}")
        };
        let counted = watch([1, 2].map(page)).unwrap();
        assert_eq!(counted.cached_tokens, tokens);
        let is_noted = counted.warnings.concat().contains("may count blocks");
        assert_eq!(is_noted, tokens == 0.0);
    }
}

#[test]
fn brim_itself_is_turned_away_at_the_first_page() {
    let for_routers = "vllm:num_requests_running{model_name=\"m\"} 0\n";
    for page in [
        for_routers.into(),
        format!("brim_requests_running 0\n{for_routers}"),
    ] {
        let mut watch = Watch::new("localhost:8000", None).unwrap();
        let error = watch.take(Duration::ZERO, (page, None)).unwrap_err();
        assert!(error.to_string().contains("run brim report"), "{error}");
    }
}
