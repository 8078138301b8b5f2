//! Traces from files: as people save them, and broken.

use braid_sched::{Generator, Options, PlanReport, Trace};

const TOML: &str = include_str!("../samples/two-leaves.toml");
const TABLES: [(&str, &str); 3] = [
    ("topo.csv", include_str!("../samples/lingjun/topo.csv")),
    ("job.csv", include_str!("../samples/lingjun/job.csv")),
    ("worker.csv", include_str!("../samples/lingjun/worker.csv")),
];

fn parse<T: AsRef<[u8]>>(files: &[(&str, T)]) -> Result<Trace, String> {
    let files: Vec<_> = files.iter().map(|(name, text)| (name.to_string(), text.as_ref().to_vec())).collect();
    Trace::parse(&files).map_err(|error| error.to_string())
}

/// The tables, with the first `from` in `file` changed to `to`.
fn edited(file: &str, from: &str, to: &str) -> Result<Trace, String> {
    parse(&TABLES.map(|(name, text)| (name, if name == file { text.replacen(from, to, 1) } else { text.into() })))
}

fn plan(trace: Result<Trace, String>) -> PlanReport {
    trace.unwrap().plan(None, &Options::default()).unwrap()
}

fn utf16(text: &str) -> Vec<u8> {
    format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect()
}

#[test]
fn the_tables_give_jobs_their_gpus_models_and_places() {
    let report = plan(parse(&TABLES));
    let jobs: Vec<_> = report.jobs.iter().map(|job| (job.name.as_str(), job.gpus, job.assumed.unwrap())).collect();
    assert_eq!(jobs, [("made-up-a", 20, "llm-7b"), ("made-up-b", 6, "llm-7b"), ("made-up-c", 16, "bert")]);
    assert_eq!(report.at_seconds, 7200.0);
    // Leaves of one name in two pods are two leaves.
    let first_ring = report.jobs[0].flows.iter().filter(|flow| flow.from_nic == 0);
    assert_eq!(first_ring.map(|flow| flow.via).collect::<Vec<_>>(), ["spines", "cores", "spines", "cores"]);
    assert!(report.trace.notes.contains(&"jobs left out, which never ran: 1 (first at job.csv, line 5)".into()));
}

#[test]
fn stated_figures_replace_assumed_ones() {
    let jobs =
        "job_name,model,gmt_job_running,gmt_job_finished,compute,traffic\nmade-up-c,,2023-08-01 09:00,,2s,50GB\n";
    let job = &plan(parse(&[TABLES[0], ("job.csv", jobs), TABLES[2]])).jobs[0];
    // Four NICs of 200 Gb/s send 100 GB a second.
    assert_eq!((job.assumed, job.compute_seconds), (None, 2.0));
    assert!((job.link_seconds - 0.5).abs() < 1e-9);
}

#[test]
fn a_toml_file_gives_the_tables_their_links() {
    let with = |toml| parse(&[TABLES[0], TABLES[1], TABLES[2], ("links.toml", toml)]);
    let report = plan(with("version = 1\n[network]\nspines = 2\ncores = 6\n"));
    assert!(report.jobs[1].flows.iter().all(|flow| flow.candidates == 6));
    assert!(with("version = 1\n[network]\nleaves = 2\n").unwrap_err().starts_with("links.toml, line 3: leaves"));
}

#[test]
fn tables_read_alike_however_they_were_saved() {
    let savings: [fn(&str) -> Vec<u8>; 7] = [
        |text| format!("\u{feff}{}", text.replace('\n', "\r\n")).into(),
        |text| utf16(text),
        |text| text.replace(',', ";").replace("\";\"", "\",\"").into(),
        |text| text.replace(',', ", ").into(),
        |text| format!("Exported \"today\n\n{text}\n  \n,,,\n").into(),
        |text| text.replace('\n', ",\n\n").into(),
        |text| text.split_once('\n').map(|(head, rows)| format!("{}\n{rows}", head.to_uppercase())).unwrap().into(),
    ];
    for (number, save) in savings.iter().enumerate() {
        assert_eq!(
            plan(parse(&TABLES.map(|(name, text)| (name, save(text))))).jobs,
            plan(parse(&TABLES)).jobs,
            "{number}"
        );
    }
}

#[test]
fn times_with_zones_give_the_same_trace() {
    let zoned = TABLES[1].1.replace(":00,", ":00+08:00,").replace(":30\n", ":30+0800\n").replace(":05\n", ":05 +08\n");
    let zoned = zoned.replace("2023/08/01 10:15", "2023-07-31T21:15:00-05:00");
    assert_eq!(parse(&[TABLES[0], ("job.csv", &zoned), TABLES[2]]).unwrap(), parse(&TABLES).unwrap());
    let error = edited("job.csv", "10:15", "10:15+08:00").unwrap_err();
    assert!(error.starts_with("job.csv, line 3: ") && error.contains("some have none"), "{error}");
}

#[test]
fn a_name_in_latin_1_is_read() {
    let saved: Vec<_> = TOML.replace("ranker", "caf\u{e9}").chars().map(|c| c as u8).collect();
    assert_eq!(
        parse(&[("a.toml", saved)]).unwrap(),
        parse(&[("a.toml", TOML.replace("ranker", "caf\u{e9}"))]).unwrap()
    );
}

#[test]
fn toml_reads_alike_however_it_was_saved() {
    let typed = TOML.replace("spines = 4", "Spines\u{a0}= \"4\"").replace("\"4, 12\"", "[4, 12]");
    for bytes in [utf16(&TOML.replace('\n', "\r\n")), format!("```toml\n{TOML}```").into(), typed.into()] {
        assert_eq!(parse(&[("pipe", bytes)]), parse(&[("a.toml", TOML)]));
    }
}

#[test]
fn a_mistake_in_toml_is_named_with_its_line() {
    for (from, to, expected) in [
        ("version = 1", "version = 2\nnew = 1", "line 2: this build reads version 1"),
        ("version = 1", "", "line 1: the file must start with `version = 1`"),
        ("leaves = 2", "leaves = ", "line 6: `leaves =`"),
        ("leaves = 2", "leafs = 2", "line 6: [network] has no key `leafs`"),
        ("leaves = 2", "leaves = 16000", "line 5: this makes 128000 hosts"),
        ("leaves = 2", "leaves = 2\npods = 2", "line 7: pods is `2`: pods need cores"),
        ("spines = 4", "", "line 5: there is no value for spines"),
        ("100Gb/s", "100GB/s", "line 9: rate is `100GB/s`: that is bytes"),
        ("nics = 2", "nics = 3", "line 13: nics is `3`"),
        ("\"4, 12\"", "\"4, 16\"", "line 25: hosts is `4, 16`: the hosts are 0 to 15"),
        ("\"4, 12\"", "\"4, 3\"", "line 25: hosts is `4, 3`: host 3 has too few GPUs free"),
        ("\"bert\"", "\"gpt\"", "line 24: name is `gpt`: so is the job on line 16"),
        ("compute = \"300ms\"", "compute = 300", "line 26: compute is `300`: write a time"),
        ("compute = \"300ms\"", "", "line 23: a job needs both compute and traffic"),
        ("resnet50", "\\u001b[2J", "line 44: model is ` [2J`"),
    ] {
        let error = parse(&[("a.toml", TOML.replacen(from, to, 1))]).unwrap_err();
        assert!(error.starts_with(&format!("a.toml, {expected}")), "{error}");
    }
}

#[test]
fn a_mistake_in_a_table_is_named_with_its_line() {
    for (file, from, to, expected) in [
        ("topo.csv", ",ASW", ",rack", "line 1: topo.csv needs the column asw"),
        ("topo.csv", "made-up-1,", "\n\nmade-up-0,", "line 5: ip is `made-up-0`: so it is on line 2"),
        ("topo.csv", "made-up-2,G1,", "made-up-2,", "line 4: the row that starts `made-up-2` has 3 fields"),
        ("topo.csv", "made-up-2,G1,", "made-up-2,,", "line 4: there is no value for dsw"),
        ("job.csv", "2023/08/01 10:15", "01/08/2023 10:15", "line 3: gmt_job_running is `01/08/2023 10:15`: write the"),
        ("job.csv", "2023/08/01 10:15", "2023/08/02 10:15", "line 3: gmt_job_running is `2023/08/02 10:15`: that is"),
        ("job.csv", "GPT", "\"GPT", "line 3: a quote is never closed"),
        ("worker.csv", "\"\"3\"\"", "\"\"9\"\"", "line 6: res is"),
        ("worker.csv", "{", "", "line 2: res is"),
    ] {
        let error = edited(file, from, to).unwrap_err();
        assert!(error.starts_with(&format!("{file}, {expected}")), "{error}");
    }
    assert!(parse(&TABLES[..2]).unwrap_err().contains("give all three"));
    assert!(parse(&[TABLES[0], TABLES[0]]).unwrap_err().contains("a second topo.csv"));
}

#[test]
fn a_job_on_an_unlisted_host_is_left_out_and_counted() {
    let report = plan(edited("worker.csv", "made-up-5", "elsewhere"));
    assert_eq!(report.trace.jobs, 2);
    assert!(report.trace.notes.iter().any(|note| note.ends_with("not in topo.csv: 1 (first at job.csv, line 4)")));
}

#[test]
fn a_generated_trace_is_the_same_from_its_file() {
    let generator = Generator { gpus: 512, spines: 2, jobs: 200, seed: 3 };
    assert_eq!(parse(&[("saved.toml", generator.toml().unwrap())]).unwrap(), generator.trace().unwrap());
}

#[test]
fn mutated_files_are_planned_or_refused() {
    let (mut random, mut planned) = (fastrand::Rng::with_seed(1), 0);
    for round in 0..1500 {
        let originals = if round % 2 == 0 { &[("a.toml", TOML)][..] } else { &TABLES };
        let mut files: Vec<_> = originals.iter().map(|&(name, text)| (name, text.as_bytes().to_vec())).collect();
        let bytes = &mut files[random.usize(..originals.len())].1;
        for _ in 0..random.u32(1..4) {
            let at = random.usize(..=bytes.len());
            let end = (at + random.usize(..3)).min(bytes.len());
            let pieces: [&[u8]; 12] =
                [b"", b"\"", b",", b"\n", b"0", b"9", b"-", b"e9", b"[", b".", b"\xff", "é".as_bytes()];
            bytes.splice(at..end, pieces[random.usize(..pieces.len())].iter().copied());
        }
        match parse(&files) {
            Ok(trace) => {
                assert!(trace.plan(None, &Options::default()).unwrap().gain.unwrap().is_finite());
                planned += 1;
            }
            Err(error) => assert!(error.contains(", line "), "{error}"),
        }
    }
    assert!((100..1400).contains(&planned), "{planned}");
}
