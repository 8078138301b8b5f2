//! `braid completions`: the completion script for a shell, made from the parser so that it cannot fall behind.

use anyhow::{Context, Result};
use clap::CommandFactory;
use clap_complete::Shell;

#[derive(clap::Args)]
#[command(after_help = "\
bash: braid completions bash > ~/.local/share/bash-completion/completions/braid
zsh:  braid completions zsh > ~/.zfunc/_braid, with fpath+=~/.zfunc before compinit
fish: braid completions fish > ~/.config/fish/completions/braid.fish")]
pub struct Args {
    /// The shell
    #[arg(ignore_case = true)]
    shell: Shell,
}

pub fn run(args: &Args) -> Result<()> {
    // The generator panics when it cannot write.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut crate::Cli::command(), "braid", &mut script);
    crate::process::print(script).context("cannot write the script")
}
