//! `docs/reference/flags.md`, from the declarations that the program itself runs on.

use braid_config::VARIABLES;
use braid_counters::COUNTERS;
use clap::{Arg, Command};

pub fn page(mut command: Command) -> String {
    let mut page = "# Flags, variables and counters\n\n\
        <!-- Generated: cargo run -q -p braid-cli -- reference > docs/reference/flags.md -->\n\n\
        ## Settings\n\n\
        PyTorch, NCCL and `Config::from_env` read these variables. `braid bench`, `doctor` and `stage` also take the flags, and \
        a flag beats its variable. A switch is 1 or 0.\n"
        .to_owned();
    for (heading, variables) in VARIABLES {
        page += &format!("\n### {heading}\n\n{HEADINGS}");
        for it in *variables {
            page += &row(it.flag().map(|flag| format!("--{flag} {}", it.value)), Some(it.name), it.help, it.default);
        }
    }
    page += "\n## Commands\n";
    command.build();
    command.get_subcommands().for_each(|command| describe(command, "braid", &mut page));
    page += "\n## Counters\n\n|In `Stats` and JSON|Metric|Meaning|\n|---|---|---|\n";
    for it in COUNTERS {
        let via = it.via.map(|via| format!("{{via=\"{via}\"}}")).unwrap_or_default();
        page += &format!("|`{}`|`braid_{}{via}`|{}|\n", it.name, it.metric, it.help);
    }
    page
}

const HEADINGS: &str = "|Flag|Variable|Meaning|Default|\n|---|---|---|---|\n";

fn row(flag: Option<String>, variable: Option<&str>, help: &str, default: &str) -> String {
    let code = |text: Option<&str>| text.map(|text| format!("`{}`", text.trim())).unwrap_or_default();
    let cells = [code(flag.as_deref()), code(variable), help.into(), default.into()];
    format!("|{}|\n", cells.map(|cell| cell.replace('|', "\\|")).join("|"))
}

fn describe(command: &Command, parent: &str, page: &mut String) {
    if command.is_hide_set() || command.get_name() == "help" {
        return;
    }
    let name = format!("{parent} {}", command.get_name());
    let is_setting = |arg: &Arg| arg.get_id().as_str().starts_with("BRAID_");
    let own = command.get_arguments().filter(|arg| !arg.is_hide_set() && arg.get_id() != "help" && !is_setting(arg));
    let rows: String = own.map(describe_argument).collect();
    let about = command.get_about().map(ToString::to_string).unwrap_or_default();
    if !rows.is_empty() {
        *page += &format!("\n### {name}\n\n{about}.\n\n{HEADINGS}{rows}");
    }
    command.get_subcommands().for_each(|command| describe(command, &name, page));
}

fn describe_argument(arg: &Arg) -> String {
    let help = arg.get_help().map(ToString::to_string).unwrap_or_default();
    let given = arg.get_default_values().first().and_then(|value| value.to_str()).filter(|&value| value != "false");
    let (help, default) =
        help.strip_suffix(']').and_then(|help| help.split_once(" [default: ")).unwrap_or((&help, given.unwrap_or("")));
    let flag = arg.to_string().replace(['<', '>'], "");
    row(Some(flag), arg.get_env().and_then(|name| name.to_str()), help, default)
}

#[cfg(test)]
mod tests {
    use std::path::{Path, PathBuf};

    use clap::{CommandFactory, Parser};

    /// The repository's root, and each page of the manual with its text.
    fn manual() -> (PathBuf, Vec<(PathBuf, String)>) {
        let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
        let folders = ["", "docs", "docs/reference", "docs/internals", "docs/contributing", "tools/wireshark"];
        let files = folders.iter().flat_map(|it| root.join(it).read_dir().unwrap()).map(|it| it.unwrap().path());
        let pages = files.filter(|path| path.extension().is_some_and(|it| it == "md"));
        (root.clone(), pages.map(|path| (path.clone(), std::fs::read_to_string(path).unwrap())).collect())
    }

    #[test]
    fn every_link_in_the_manual_leads_to_a_file_and_a_heading() {
        let anchor = |heading: &str| {
            let kept = heading
                .trim_start_matches(['#', ' '])
                .replace(|c: char| !c.is_alphanumeric() && !" -_".contains(c), "");
            kept.to_lowercase().replace(' ', "-")
        };
        for (page, text) in manual().1 {
            for link in text.split("](").skip(1).filter_map(|it| it.split(')').next()).filter(|it| !it.contains("://"))
            {
                let (file, heading) = link.split_once('#').unwrap_or((link, ""));
                let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
                let has_heading = |text: String| text.lines().any(|it| it.starts_with('#') && anchor(it) == heading);
                let is_there =
                    std::fs::read_to_string(&target).is_ok_and(|text| heading.is_empty() || has_heading(text));
                assert!(is_there, "{} links to {link}", page.display());
            }
        }
    }

    /// The lab runs those that need hosts.
    #[test]
    fn every_command_in_the_manual_parses_and_those_that_only_simulate_run() {
        let ((root, pages), mut counts) = (manual(), [0, 0]);
        let scripts =
            pages.iter().flat_map(|(_, text)| text.split("```sh").skip(1).filter_map(|it| it.split("```").next()));
        for line in scripts.flat_map(str::lines).map(|line| line.trim_start_matches("sudo ")) {
            let words = shell_words::split(line).unwrap_or_default().into_iter().take_while(|word| word != ">");
            let in_root = |word: String| if word.starts_with("userspace/") { root.join(word) } else { word.into() };
            if line.starts_with("braid ") {
                let cli =
                    crate::Cli::try_parse_from(words.map(in_root)).unwrap_or_else(|error| panic!("{line}: {error}"));
                counts[0] += 1;
                if ["braid sim", "braid sched plan", "braid sched simulate"].iter().any(|it| line.starts_with(it)) {
                    crate::run(cli.command).unwrap();
                    counts[1] += 1;
                }
            }
        }
        assert!(counts[0] > 20 && counts[1] > 2, "{counts:?}");
    }

    #[test]
    fn the_committed_page_is_current_and_has_every_variable_that_the_source_reads() {
        let (root, page) = (manual().0, super::page(crate::Cli::command()));
        let committed = std::fs::read_to_string(root.join("docs/reference/flags.md")).unwrap();
        assert!(page == committed, "run: cargo run -q -p braid-cli -- reference > docs/reference/flags.md");
        let mut directories = vec![root.join("userspace")];
        while let Some(directory) = directories.pop() {
            for path in directory
                .read_dir()
                .unwrap()
                .map(|entry| entry.unwrap().path())
                .filter(|it| !it.to_string_lossy().ends_with("tests"))
            {
                directories.extend(path.is_dir().then(|| path.clone()));
                let text = std::fs::read_to_string(&path).unwrap_or_default();
                let source =
                    text.split("#[cfg(test)]\nmod tests").next().filter(|_| !path.ends_with("tests.rs")).unwrap_or("");
                for name in source
                    .split('"')
                    .filter(|it| it.starts_with("BRAID_") && it.chars().all(|c| c.is_ascii_uppercase() || c == '_'))
                {
                    assert!(page.contains(name), "{} reads {name}; list it in `VARIABLES`", path.display());
                }
            }
        }
    }
}
