//! Each shell loads its script and completes with it.

use std::process::Command;

const BRAID: &str = env!("CARGO_BIN_EXE_braid");

/// Runs `commands` in `shell`, with the path of its completion script in `$SCRIPT`.
fn in_shell(shell: &str, commands: &str) -> String {
    let generated = Command::new(BRAID).args(["completions", shell]).output().unwrap();
    assert!(generated.status.success(), "{generated:?}");
    let home = tempfile::tempdir().unwrap();
    let script = home.path().join("_braid");
    std::fs::write(&script, generated.stdout).unwrap();
    let run = Command::new(shell).args(["-c", commands]).env("SCRIPT", script).env("HOME", home.path()).output();
    let output = run.expect("the shell is installed");
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn bash_completes_a_subcommands_flags() {
    let commands = "source $SCRIPT; COMP_WORDS=(braid launch --hostf); COMP_CWORD=2; _braid braid --hostf launch; \
                    echo ${COMPREPLY[@]}";
    assert_eq!(in_shell("bash", commands), "--hostfile\n");
}

#[test]
#[ignore = "needs fish"]
fn fish_completes_subcommands() {
    let offered = in_shell("fish", "source $SCRIPT; complete -C 'braid doc'");
    assert!(offered.starts_with("doctor\t"));
}

#[test]
#[ignore = "needs zsh"]
fn zsh_parses_the_script_and_registers_it() {
    let commands = "zsh -n $SCRIPT && fpath+=$HOME && autoload compinit && compinit -u && print $_comps[braid]";
    assert_eq!(in_shell("zsh", commands), "_braid\n");
}

#[test]
fn an_unknown_shell_is_refused_with_the_known_ones() {
    let output = Command::new(BRAID).args(["completions", "csh"]).output().unwrap();
    assert!(output.status.code() == Some(2) && String::from_utf8_lossy(&output.stderr).contains("zsh"), "{output:?}");
}
