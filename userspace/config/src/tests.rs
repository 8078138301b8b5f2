use super::*;

pub(crate) fn lookup<'a>(vars: &'a [(&str, &str)]) -> impl Fn(&str) -> Option<String> + 'a {
    move |name| vars.iter().find(|(key, _)| *key == name).map(|(_, value)| value.to_string())
}

#[test]
fn every_variable_reaches_its_field() {
    let config = Config::from_vars(lookup(&[
        ("BRAID_IFNAME", "eth1"),
        ("BRAID_LINK", "udp"),
        ("BRAID_ZERO_COPY", "1"),
        ("BRAID_PATHS", "16"),
        ("BRAID_PORTS", "7000-7099"),
        ("BRAID_QUEUES", "2-5"),
        ("BRAID_CC", "cubic"),
        ("BRAID_LB", "p2c"),
        ("BRAID_PEER_TIMEOUT", "2.5"),
        ("BRAID_JOIN_TIMEOUT", "600"),
        ("BRAID_KEY", "secret"),
        ("BRAID_ENCRYPT", "1"),
        ("BRAID_ADVERTISE", "192.0.2.1:9000"),
        ("BRAID_ENGINES", "4"),
        ("BRAID_SHM", "on"),
        ("BRAID_AGENT", "/run/agent"),
        ("BRAID_DETERMINISTIC", "1"),
        ("BRAID_METRICS", "[::1]:9464"),
        ("BRAID_RECORD_DIR", "records"),
        ("BRAID_CLASS", "low"),
        ("BRAID_RDMA_DEVICE", "mlx5_0:1"),
        ("BRAID_RDMA_GID", "3"),
        ("BRAID_RDMA_MODE", "ud"),
    ]))
    .unwrap();
    assert_eq!(config.ifname.as_deref(), Some("eth1"));
    assert_eq!(format!("{} {} {}", config.link, config.cc, config.lb), "udp cubic p2c");
    assert_eq!((config.zero_copy, config.paths, config.ports), (true, 16, Some(7000..=7099)));
    assert_eq!((config.peer_timeout.as_millis(), config.join_timeout.as_secs()), (2500, 600));
    assert_eq!((config.key.as_deref(), config.queues), (Some("secret"), Some(2..=5)));
    assert_eq!((config.encrypt, config.engines, config.shm, config.deterministic), (true, 4, Some(true), true));
    assert_eq!((config.advertise, config.metrics), ("192.0.2.1:9000".parse().ok(), "[::1]:9464".parse().ok()));
    assert_eq!((config.agent, config.record_dir), (Some("/run/agent".into()), Some("records".into())));
    assert_eq!((config.class, config.rdma_device.as_deref()), (Class::Low, Some("mlx5_0:1")));
    assert_eq!((config.rdma_gid, config.rdma_mode), (Some(3), Some(RdmaMode::Ud)));
}

#[test]
fn a_bad_value_is_refused_under_its_variables_name() {
    for (name, values) in [
        ("BRAID_IFNAME", &["a/b", "a-name-that-is-too-long", "a,", "a,b,a", "a,b,c,d,e,f,g,h,i"][..]),
        ("BRAID_LINK", &["sctp", "shm"]),
        ("BRAID_ZERO_COPY", &["maybe"]),
        ("BRAID_PATHS", &["0", "257", "-1", "many"]),
        ("BRAID_PORTS", &["7000", "9-8", "0-5", "1-65536"]),
        ("BRAID_QUEUES", &["5-2", "256", "0,1", "-1", "some"]),
        ("BRAID_CC", &["reno"]),
        ("BRAID_LB", &["ecmp"]),
        ("BRAID_PEER_TIMEOUT", &["0", "-1", "nan", "inf", "1e18"]),
        ("BRAID_JOIN_TIMEOUT", &["5 parsecs"]),
        ("BRAID_KEY", &["", " \n"]),
        ("BRAID_OPEN", &["maybe"]),
        ("BRAID_ENGINES", &["0", "33", "all"]),
        ("BRAID_ADVERTISE", &["host", "0.0.0.0", "192.0.2.1:9000"]),
        ("BRAID_METRICS", &["9464"]),
        ("BRAID_SCHEDULER", &["host", "29700", ":29700", "host:0", "host:65536", "::1:29700", "http://host:1"]),
        ("BRAID_JOB", &["two\nlines", &"x".repeat(129)]),
        ("BRAID_GPUS", &["0", "-1", "all", "65537"]),
        ("BRAID_COMPUTE", &["0", "-1", "nan", "soon", "86401"]),
        ("BRAID_RDMA_GID", &["256", "v2"]),
        ("BRAID_RDMA_MODE", &["srd"]),
    ] {
        for value in values {
            let error = Config::from_vars(lookup(&[(name, value)])).unwrap_err();
            assert!(matches!(error, ConfigError::Invalid { variable, .. } if variable == name), "{error}");
        }
    }
}

#[test]
fn an_error_gives_the_flag_the_variable_and_the_fix() {
    let error = Config::from_vars(lookup(&[("BRAID_PEER_TIMEOUT", "soon")])).unwrap_err();
    assert_eq!(
        error.to_string(),
        "bad --peer-timeout (BRAID_PEER_TIMEOUT) \"soon\": expected seconds, from 0.1 to 2592000"
    );
}

#[test]
fn debug_output_hides_the_key() {
    let shown = format!("{:?}", Config { key: Some("hunter2".into()), ..Config::default() });
    assert!(shown.contains("(hidden)") && !shown.contains("hunter2"), "{shown}");
}

#[test]
fn a_peer_time_out_of_any_length_is_told_from_the_default() {
    assert_eq!(Config::default().chosen_peer_timeout(), None);
    let chosen = Config::from_vars(lookup(&[("BRAID_PEER_TIMEOUT", "120")])).unwrap().chosen_peer_timeout();
    assert_eq!(chosen, Some(Duration::from_secs(120)));
}

#[test]
fn only_an_explicit_setting_lets_files_go_in_the_clear_or_a_port_go_without_a_key() {
    let for_files = |vars| Config::from_vars(lookup(vars)).unwrap().for_files();
    assert!(for_files(&[]).encrypt && Config::default().for_files().encrypt);
    assert!(!for_files(&[("BRAID_ENCRYPT", "0")]).encrypt);
    let key = |vars| Keyring::of(&for_files(vars)).unwrap().keys().first().map(String::as_str).map(String::from);
    assert_eq!((key(&[("BRAID_KEY", "secret\n")]), key(&[("BRAID_OPEN", "1")])), (Some("secret".into()), None));
    let error = Config::from_vars(lookup(&[("BRAID_KEY", "secret"), ("BRAID_OPEN", "1")])).unwrap_err();
    assert!(error.to_string().ends_with("BRAID_KEY is set too; keep one"), "{error}");
}

#[test]
fn the_schedulers_variables_reach_their_fields() {
    let vars = [("BRAID_SCHEDULER", " head:29700\r"), ("BRAID_GPUS", "8"), ("BRAID_COMPUTE", "0.25")];
    let config = Config::from_vars(lookup(&vars)).unwrap();
    assert_eq!((config.scheduler.as_deref(), config.gpus), (Some("head:29700"), 8));
    assert_eq!((config.compute, config.job), (Some(Duration::from_millis(250)), None));
}

#[test]
fn a_job_without_a_name_gets_its_launchers() {
    let vars = [
        ("BRAID_JOB", "gpt"),
        ("SLURM_JOB_ID", "71"),
        ("MASTER_ADDR", "node1"),
        ("MASTER_PORT", "29500"),
        ("BRAID_MASTER", "node1:7"),
    ];
    let job = |skipped: usize| {
        let config = Config::from_vars(lookup(&vars[skipped..])).unwrap();
        assert_eq!(config.job.is_some(), skipped == 0);
        config.job.or(config.default_job).unwrap()
    };
    assert_eq!([0, 1, 2, 4].map(job), ["gpt", "slurm-71", "node1:29500", "node1:7"]);
    let on_one_host = [("MASTER_ADDR", "localhost"), ("MASTER_PORT", "29500")];
    assert_eq!(Config::from_vars(lookup(&on_one_host)).unwrap().default_job, None);
}
