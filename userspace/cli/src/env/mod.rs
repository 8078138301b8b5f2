//! `braid env`: the shell lines that make NCCL or RCCL use the plugin, or fail.

mod locate;

use std::ffi::OsString;
use std::io::{self, Write};
use std::ops::RangeInclusive;
use std::path::Path;

use anyhow::{Context, Result, ensure};

/// NCCL copies `NCCL_NET_PLUGIN` into 255 bytes, with a terminator.
const PLUGIN_PATH_MAX: usize = 254;
/// In Mb/s: what the plugin takes.
const SPEEDS: RangeInclusive<u32> = 1..=100_000_000;

#[derive(clap::Args)]
#[command(after_help = "Use it on every host, before the job starts:  eval \"$(braid env)\"")]
pub struct Args {
    /// The plugin's library [default: the one installed with this command]
    #[arg(long, env = "BRAID_NCCL_PLUGIN", value_name = "FILE")]
    plugin: Option<OsString>,
    /// For AMD's RCCL, which looks for the library under another name
    #[arg(long, env = "BRAID_RCCL", value_parser = parse_switch)]
    rccl: bool,
    /// The speed to report to NCCL, in Mb/s [default: the NIC's own]
    #[arg(long, env = "BRAID_SPEED", value_name = "MBIT")]
    speed: Option<String>,
    /// Use GPUDirect however far the NIC is from the GPU; without GPUDirect, NCCL stages through the host
    #[arg(long, env = "BRAID_NCCL_CUDA", value_parser = parse_switch)]
    cuda: bool,
}

/// An empty variable counts as unset.
fn parse_switch(text: &str) -> Result<bool, &'static str> {
    match text.trim().to_ascii_lowercase().as_str() {
        "" | "0" | "false" | "no" | "off" => Ok(false),
        "1" | "true" | "yes" | "on" => Ok(true),
        _ => Err("expected 1 or 0"),
    }
}

pub fn run(args: &Args) -> Result<()> {
    let mut out = io::stdout().lock();
    // `eval` hides this command's failure. These come first, so that NCCL then fails too, and does not use its sockets.
    writeln!(out, "{}\n{}", set("NCCL_NET", "braid"), unless_set("NCCL_DEBUG", "WARN"))?;

    let name = if args.rccl { locate::RCCL_NAME } else { locate::NCCL_NAME };
    let library = match args.plugin.as_ref().filter(|path| !path.is_empty()) {
        Some(path) => locate::given(Path::new(path))?,
        None => locate::near(&std::env::current_exe().context("cannot tell where this command is")?, name)?,
    };
    let mut lines = loading(&library, name)?;
    if let Some(speed) = args.speed.as_deref().map(str::trim).filter(|speed| !speed.is_empty()) {
        let is_valid = speed.parse().is_ok_and(|speed| SPEEDS.contains(&speed));
        ensure!(is_valid, "bad --speed (BRAID_SPEED) {speed:?}: expected Mb/s, such as 100000 for 100 Gb/s");
        lines.push(set("BRAID_SPEED", speed));
    }
    if args.cuda {
        ensure!(!args.rccl, "--cuda (BRAID_NCCL_CUDA) is for NVIDIA's GPUs; with --rccl, leave it out");
        // NCCL otherwise passes device pointers only to a NIC on the GPU's own PCI switch.
        lines.extend([set("BRAID_NCCL_CUDA", "1"), unless_set("NCCL_NET_GDR_LEVEL", "SYS")]);
    }
    Ok(writeln!(out, "{}", lines.join("\n"))?)
}

/// By name where that is possible and harmless, since every release of NCCL can do it; otherwise by path.
fn loading(library: &Path, name: &str) -> Result<Vec<String>> {
    let path = library.to_str().with_context(|| format!("{} is not UTF-8; move the plugin", library.display()))?;
    // The dynamic loader splits its search path at `:` and `;`, and expands what follows `$` in any path.
    let directory = path.strip_suffix(name).and_then(|rest| rest.strip_suffix('/'));
    let expands =
        ["ORIGIN", "LIB", "PLATFORM"].iter().any(|word| path.replace("${", "$").contains(&format!("${word}")));
    ensure!(!expands, "the dynamic loader would expand the `$` in {path}; move the plugin");
    let may_be_searched = |directory: &&str| !directory.contains([':', ';']) && locate::has_only_the_plugin(directory);
    if let Some(directory) = directory.filter(may_be_searched) {
        let search = set("LD_LIBRARY_PATH", directory) + "\"${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}\"";
        return Ok(vec![set("NCCL_NET_PLUGIN", "braid"), search]);
    }
    ensure!(
        path.len() <= PLUGIN_PATH_MAX && !path.contains(','),
        "NCCL cannot load a plugin whose path has a comma or over {PLUGIN_PATH_MAX} bytes; link {path} as {name} in \
         a directory of your own, and give that to --plugin"
    );
    Ok(vec![set("NCCL_NET_PLUGIN", path)])
}

fn set(variable: &str, value: &str) -> String {
    format!("export {variable}={}", shell_words::quote(value))
}

fn unless_set(variable: &str, word: &str) -> String {
    format!("export {variable}=\"${{{variable}:-{word}}}\"")
}
