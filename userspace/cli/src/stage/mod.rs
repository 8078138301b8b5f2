//! `braid stage`: copy a file or a tree from rank 0 to the other ranks' disks, or serve one to data loaders.

mod priority;
mod progress;
mod serve;

use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use braid::{Class, Config, Group, Rank};
use braid_config::ConfigExt;
use braid_rendezvous::MembershipExt;
use braid_stage::{Progress, Summary, broadcast};
use clap::builder::BoolishValueParser;
use indicatif::HumanBytes;
use serde::Serialize;

use crate::settings::Settings;
use braid_text::show::count;

#[derive(clap::Args)]
#[command(
    after_help = "\
Only those with the same key get in: the launch's own, BRAID_KEY, or else ~/.config/braid/key, which is made on first use.
Files are encrypted unless BRAID_ENCRYPT is 0.",
    mut_arg("BRAID_CLASS", |class| {
        class.default_value("background").help("Who gives way on a shared link: high, normal, low or background")
    })
)]
pub struct Args {
    /// The file or directory to send; only rank 0 reads it
    source: PathBuf,
    /// Where the other ranks put it: a directory's contents go into DEST, and a file goes where `cp` would put it
    #[arg(value_name = "DEST", required_unless_present = "serve")]
    destination: Option<PathBuf>,
    /// In place of DEST: serve the directory SOURCE to `braid.Dataset`, at this TCP address, until stopped
    #[arg(long, env = "BRAID_SERVE", value_name = "HOST:PORT", conflicts_with = "destination")]
    serve: Option<String>,
    /// Print the summary as one JSON object
    #[arg(long, env = "BRAID_JSON", value_parser = BoolishValueParser::new())]
    json: bool,
    #[command(flatten)]
    settings: Settings,
}

#[derive(Serialize)]
struct Row<'a> {
    world: usize,
    class: String,
    #[serde(flatten)]
    summary: &'a Summary,
    gbit: f64,
}

pub fn run(args: &Args) -> Result<()> {
    let config = args.settings.config()?.for_files();
    let give_way = if config.class == Class::Background { priority::lower } else { || {} };
    match (&args.serve, &args.destination) {
        (Some(address), _) => {
            give_way();
            serve::run(&args.source, address, &config, args.json)
        }
        (None, destination) => copy(args, &config, destination.as_ref().context("give DEST or --serve")?, give_way),
    }
}

fn copy(args: &Args, config: &Config, destination: &Path, give_way: fn()) -> Result<()> {
    // Nothing else tells apart two copies that one user starts by hand at one master.
    let source: PathBuf = args.source.components().filter(|part| *part != Component::CurDir).collect();
    let membership = args.settings.membership()?.or_run(config, format!("staging {source:?}"));
    // A write past `ulimit -f` is then an error that the other ranks can be told, and not a silent death.
    signal_hook::flag::register(libc::SIGXFSZ, Arc::default()).context("cannot handle SIGXFSZ")?;
    let group = Group::join(&membership, config)?;
    let is_first = membership.rank == Rank(0);
    // Not sooner: probes that wait for a busy job's CPU say nothing of the network, and the chain would cross racks.
    let progress = &Progress::calling(give_way);
    let summary = progress::shown(progress, is_first, || broadcast(&group, &args.source, destination, progress))?;
    if !is_first {
        return Ok(());
    }
    let gbit = summary.bytes_sent as f64 * 8e-9 / summary.seconds;
    let row = Row { world: membership.world, class: config.class.to_string(), summary: &summary, gbit };
    let line = if args.json { serde_json::to_string(&row)? } else { sentence(&row) };
    crate::process::print(line + "\n").context("cannot write the summary")
}

fn sentence(Row { summary, gbit, .. }: &Row) -> String {
    let (what, receipts) =
        (format!("{} ({})", count(summary.files as usize, "file"), HumanBytes(summary.bytes)), summary.receipts);
    if summary.chain.len() == 1 {
        return format!("Copied nothing: no other rank has a destination apart from the source's {what}.");
    }
    format!(
        "Staged {what} to {} in {:.1} s: {} written, {} already there; sent {} at {:.0} Mb/s.",
        count(summary.chain.len() - 1, "destination"),
        summary.seconds,
        receipts.files_written,
        receipts.files_skipped,
        HumanBytes(summary.bytes_sent),
        gbit * 1e3,
    )
}
