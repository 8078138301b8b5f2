use braid_results::{Run, Spread};

/// Saved by a short run of development builds, so its figures say nothing about speed. It must always open.
const VERSION_1: &str = include_str!("version-1.json");
const LINE: &str = r#"{"op":"stream","link":"xdp","world":2,"bytes":125000,"iters":9,"p50_us":1.0,"mean_us":1000.0,"cpu_us":500.0,"wrong":0,"xdp_share":0.25}"#;

fn parse(text: &str) -> anyhow::Result<Run> {
    braid_results::parse(&braid_text::decode(text.as_bytes()))
}

fn refusal(text: &str) -> String {
    format!("{:#}", parse(text).unwrap_err())
}

#[test]
fn a_run_of_version_1_opens_however_it_was_saved() {
    let clean = parse(VERSION_1).unwrap();
    assert!(clean.complete && !clean.machines.is_empty() && !clean.trials.is_empty() && !clean.absences.is_empty());
    assert!(clean.best().iter().any(|series| series.contender == "braid-xdp" && series.carriers() == "xdp"));
    let json = |run: &Run| serde_json::to_string(run).unwrap();
    let with_a_new_field = VERSION_1.replacen('{', "{\n\"new\": 1,", 1);
    for text in [format!("\u{feff}{}", VERSION_1.replace('\n', "\r\n")), json(&clean), with_a_new_field] {
        assert_eq!(json(&parse(&text).unwrap()), json(&clean));
    }
}

#[test]
fn a_later_version_is_refused_by_number() {
    assert!(refusal(&VERSION_1.replace("\"version\": 1", "\"version\": 2")).contains("version 2"));
}

#[test]
fn repeated_lines_are_samples_of_one_series() {
    let slower = LINE.replace("1000.0", "3000.0");
    let run = parse(&format!("\u{feff}{LINE}\r\n\r\n[0 node1] {slower}\r\n\u{feff}{LINE}")).unwrap();
    let [series] = &run.series[..] else { panic!("{run:?}") };
    assert_eq!(series.time_us(), Spread { median: 1000.0, least: 1000.0, most: 3000.0 });
    assert_eq!((series.gbit().median, series.cpu_seconds_per_gigabyte()), (1.0, Some(4.0)));
    assert_eq!(series.carriers(), "udp 75%, xdp 25%");
}

#[test]
fn a_bad_line_is_named() {
    for (line, cause) in [
        (LINE.replace("\"world\":2,", ""), "line 3: missing field `world`"),
        (LINE.replace("\"wrong\":0", "\"wrong\":5"), "line 3: 5 elements arrived wrong"),
        (LINE[..40].into(), "line 3: EOF"),
        ("# braid stream".into(), "line 3 is not JSON"),
    ] {
        let refusal = refusal(&format!("{LINE}\n\n{line}\n"));
        assert!(refusal.starts_with(cause), "{refusal}");
    }
    assert!(refusal(&VERSION_1.replacen("\"complete\": true", "\"complete\": 7", 1)).starts_with("line 6:"));
}

#[test]
fn whatever_a_mutation_lets_through_has_positive_times() {
    let (mut random, mut opened) = (fastrand::Rng::with_seed(1), 0);
    for (original, tries) in [(VERSION_1, 100), (LINE, 3000)] {
        for _ in 0..tries {
            let mut bytes = original.as_bytes().to_vec();
            bytes[random.usize(..original.len())] = *random.choice(b"-09e\"{}[],\n\xff").unwrap();
            let Ok(run) = parse(&String::from_utf8_lossy(&bytes)) else { continue };
            opened += 1;
            assert!(run.best().iter().all(|series| series.time_us().least > 0.0 && series.gbit().median >= 0.0));
        }
    }
    assert!(opened > 100);
}
