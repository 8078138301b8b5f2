//! `braid top`: the peers and paths of this host's braid processes, live.

mod screen;
mod table;

use std::io::{self, ErrorKind, IsTerminal, Write};
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result};
use braid_observe::Survey;
use braid_observe::rates::Frames;
use clap::builder::BoolishValueParser;
use signal_hook::consts::SIGTERM;

use self::table::Detail;

/// A process that runs at all answers in milliseconds; a stopped one holds up each refresh for this long.
const PATIENCE: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
#[command(
    after_help = "Keys: q quits, p shows or hides all paths, and c the counters; arrows, j, k, space and b scroll.\n\
                        Without a terminal it prints once, unless --count says otherwise."
)]
pub struct Args {
    /// Only these processes [default: all of this user's, or everyone's for root]
    #[arg(long, env = "BRAID_PID", value_name = "LIST", value_delimiter = ',')]
    pid: Vec<u32>,
    /// Only this peer: a rank, a name or an address
    #[arg(long, env = "BRAID_TOP_PEER", value_parser = parse_peer)]
    peer: Option<String>,
    /// List every path that was tried, and not only each peer's busiest and worst
    #[arg(long, env = "BRAID_TOP_ALL_PATHS", value_parser = BoolishValueParser::new())]
    all_paths: bool,
    /// List each endpoint's counters too
    #[arg(long, env = "BRAID_TOP_COUNTERS", value_parser = BoolishValueParser::new())]
    counters: bool,
    /// Time between refreshes, over which rates are taken
    #[arg(long, env = "BRAID_TOP_INTERVAL", value_name = "SECONDS", default_value = "1", value_parser = parse_interval)]
    interval: Duration,
    /// Print once and exit
    #[arg(long, env = "BRAID_TOP_ONCE", value_parser = BoolishValueParser::new())]
    once: bool,
    /// Print this many times, one below the other; 0 for ever
    #[arg(long, env = "BRAID_TOP_COUNT", value_name = "N")]
    count: Option<u64>,
    /// Print one JSON object for each refresh, with every path that was tried
    #[arg(long, env = "BRAID_JSON", value_parser = BoolishValueParser::new())]
    json: bool,
    /// Show nothing, and serve the processes' Prometheus metrics here
    #[arg(long, env = "BRAID_TOP_PROMETHEUS", value_name = "IP:PORT")]
    prometheus: Option<SocketAddr>,
}

impl Args {
    fn detail(&self) -> Detail {
        Detail { all_paths: self.all_paths, counters: self.counters }
    }
}

fn parse_interval(text: &str) -> Result<Duration, String> {
    braid_text::parse::seconds(text, 0.05..=3600.0)
}

fn parse_peer(text: &str) -> Result<String, &'static str> {
    let is_sound = text.len() <= 256 && !text.contains(char::is_control);
    is_sound.then(|| text.into()).ok_or("expected a rank, a name or an address")
}

pub fn run(args: &Args) -> Result<()> {
    let survey = Survey::new(&args.pid, PATIENCE)?;
    if let Some(address) = args.prometheus {
        return serve(address, &survey);
    }
    let frames = Frames::start(survey, args.peer.clone());
    let is_watched = io::stdout().is_terminal() && std::env::var_os("TERM").is_some_and(|term| term != "dumb");
    let outcome = match args.once.then_some(1).or(args.count) {
        None if is_watched && !args.json => screen::show(frames, args.interval, args.detail()),
        count => print(frames, args, count.unwrap_or(u64::from(!is_watched))),
    };
    match outcome {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        outcome => outcome.context("cannot write to the output"),
    }
}

fn print(mut frames: Frames, args: &Args, count: u64) -> io::Result<()> {
    for number in (0..).take_while(|&number| count == 0 || number < count) {
        if count != 1 || frames.has_endpoints() {
            sleep(args.interval);
        }
        let frame = frames.refresh();
        let text = match args.json {
            true => serde_json::to_string(&frame)?,
            false => table::lines(&frame, args.detail()).join("\n"),
        };
        writeln!(io::stdout(), "{}{text}", if number > 0 && !args.json { "\n" } else { "" })?;
    }
    Ok(())
}

fn serve(address: SocketAddr, survey: &Survey) -> Result<()> {
    let listener = TcpListener::bind(address)
        .with_context(|| format!("cannot listen on {address}; give --prometheus a free port of this host"))?;
    // As a container's first process, it would otherwise ignore this.
    signal_hook::flag::register_conditional_shutdown(SIGTERM, 0, Arc::new(true.into()))
        .context("cannot handle signals")?;
    tracing::info!("metrics at http://{}/metrics", listener.local_addr()?);
    match braid_observe::serve_metrics(listener, survey).context("cannot wait for scrapes")? {}
}
