//! The scenario file, as people write and save it.

use braid_sim::{Report, Scenario, run};

const SAMPLE: &str = r#"version = 1
[network]
leaves = 2
spines = 2
hosts_per_leaf = 2
[links]
rate = "10Gb/s"
delay = "1us"
queue = "64KiB"
[[workload]]
kind = "incast"
from = "1-3"
to = 0
size = "200kB"
[[fault]]
kind = "lossy"
at = "spine 1"
loss = "2%"
"#;

fn changed(old: &str, new: &str) -> String {
    assert!(SAMPLE.contains(old), "{old}");
    SAMPLE.replacen(old, new, 1)
}

fn result(text: &str) -> Report {
    run(&text.parse().unwrap()).unwrap()
}

#[test]
fn other_spellings_of_a_value_mean_the_same() {
    let expected = result(SAMPLE);
    for (old, new) in [
        ("10Gb/s", "10 GBIT/S"),
        ("10Gb/s", "10000mbps"),
        ("1us", "1 \u{b5}s"),
        ("1us", "0.001MS"),
        ("\"64KiB\"", "65536"),
        ("64KiB", "64k"),
        ("200kB", "0.2 mb"),
        ("\"1-3\"", "[1, 2, 3]"),
        ("1-3", "1, 2 - 3"),
        ("spine 1", " Spine1 "),
        ("incast", "INCAST"),
    ] {
        assert_eq!(result(&changed(old, new)), expected, "{new}");
    }
    assert_ne!(result(&changed("200kB", "200KiB")), expected);
}

#[test]
fn every_way_of_saving_the_file_reads_the_same() {
    let text = changed("1us", "1\u{b5}s").replace('\n', "\r\n");
    let marked = format!("\u{feff}{text}");
    let files: [Vec<u8>; 5] = [
        marked.clone().into(),
        marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        marked.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        text.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        text.chars().map(|c| c as u8).collect(),
    ];
    let path = format!("{}/saved-{}.toml", env!("CARGO_TARGET_TMPDIR"), std::process::id());
    for bytes in files {
        std::fs::write(&path, bytes).unwrap();
        assert_eq!(run(&Scenario::load(&path).unwrap()).unwrap(), result(SAMPLE));
    }
    std::fs::remove_file(path).unwrap();
}

#[test]
fn a_mistake_is_reported_with_its_line_its_value_and_the_fix() {
    for (old, new, line, fix) in [
        ("version = 1", "version = 2", 1, "use a newer braid"),
        ("leaves = 2", "leaves = -1", 3, "from 1 to 16384"),
        ("leaves = 2", "leafs = 2", 3, "use pods, leaves"),
        ("[links]", "[link]", 6, "`links`"),
        ("\"10Gb/s\"", "10", 7, "such as \"2.5Gb/s\""),
        ("10Gb/s", "10GB/s", 7, "write bits"),
        ("1us", "1,5us", 8, "such as \"1.5ms\""),
        ("64KiB", "1KiB", 9, "at least 1514 bytes"),
        ("1-3", "1-4", 12, "the hosts are 0 to 3"),
        ("1-3", "0-3", 12, "leave it out"),
        ("1-3", "1-3, 2", 12, "list it once"),
        ("to = 0", "hosts = 0", 13, "no key \"hosts\""),
        ("200kB", "2TB", 14, "to 1099511627776 bytes"),
        ("spine 1", "spine 2", 17, "there are 2, counted from 0"),
        ("spine 1", "host 0 - spine 1", 17, "the ends of one link"),
        ("\"2%\"", "0.02", 18, "such as \"0.5%\""),
    ] {
        let error = changed(old, new).parse::<Scenario>().unwrap_err().to_string();
        assert!(error.starts_with(&format!("line {line}, ")) && error.contains(new) && error.contains(fix), "{error}");
    }
}

#[test]
fn an_unknown_table_cannot_command_a_terminal() {
    let error = changed("[links]", r#"["\u001b[2J"]"#).parse::<Scenario>().unwrap_err().to_string();
    assert!(error.starts_with("line 6, ") && !error.contains(char::is_control), "{error:?}");
}

#[test]
fn a_scenario_past_a_limit_is_refused() {
    let all_to_all = changed("\"incast\"\nfrom = \"1-3\"\nto = 0", "\"all-to-all\"");
    for (text, limit) in [
        (changed("leaves = 2", "leaves = 16384"), "16384 hosts"),
        (changed("200kB", "1TB"), "at most 1000000000"),
        (all_to_all.replace("leaves = 2", "leaves = 200"), "at most 65536"),
        (SAMPLE.to_owned() + &"#".repeat(1 << 20), "at most 1 MiB"),
        (String::new(), "version = 1"),
    ] {
        let error = text.parse::<Scenario>().unwrap_err().to_string();
        assert!(error.contains(limit), "{error}");
    }
}

#[test]
fn flows_that_are_cut_off_are_counted_and_have_no_time() {
    let report = result(&changed("\"lossy\"\nat = \"spine 1\"\nloss = \"2%\"", "\"dead\"\nat = \"spines\""));
    let incast = &report.workloads[0];
    assert_eq!((incast.unfinished, incast.slowest_us), (2, None));
    assert!(incast.failure.is_some() && incast.per_flow[0].time_us.is_some(), "{report}");
}

#[test]
fn a_higher_priority_takes_the_link() {
    let flow = |from, priority| {
        format!("[[workload]]\nkind = 'flows'\nfrom = {from}\nto = 0\nsize = '2MB'\npriority = {priority}\n")
    };
    let network = SAMPLE.split("[[workload]]").next().unwrap().replace("64KiB", "1MiB");
    for urgent in [0, 1] {
        let report = result(&format!("{network}{}{}", flow(2, 1 - urgent), flow(3, urgent)));
        let ratio = |index: usize| report.workloads[index].slowest_to_line.unwrap();
        assert!(ratio(urgent) < 1.3 && ratio(1 - urgent) > 1.9, "{report}");
    }
}
