//! One HTML page that needs no script and no other file.

use braid_results::Run;

use super::tables::{self, Table};
use super::{circumstances, describe_absence, escape, figures};
use crate::targets::Verdict;

const HEAD: &str = include_str!("head.html");
const METHOD: &str = "Every contender takes its turn in each round, and checks its data outside the timed part. A figure is \
    the median of the rounds, and a bar runs from the least to the greatest. A peer is shown in its best variant at each \
    size. CPU time is that of all ranks together, spinning included.";

pub fn page(run: &Run) -> String {
    let paragraph = |text: &String| format!("<p class=\"fact\">{}</p>\n", escape(text));
    let mut page = format!("{HEAD}<h1>braid beside its peers</h1>\n");
    page.extend(circumstances(run).iter().map(paragraph));
    let program =
        if run.arguments.first().is_some_and(|word| word == "evaluate") { "braid" } else { "cargo xtask bench" };
    page += &format!("<p class=\"fact\"><code>{program} {}</code></p>\n", escape(&shell_words::join(&run.arguments)));
    page += &format!("<p>{METHOD}</p>\n");
    for summary in tables::verdict(run).into_iter().chain(tables::targets(run)) {
        page += &format!("<h2>{}</h2>\n{}", summary.title, table(&summary));
    }
    if !run.absences.is_empty() {
        let items: String =
            run.absences.iter().map(|it| format!("<li>{}</li>\n", escape(&describe_absence(it)))).collect();
        page += &format!("<h2>Not measured</h2>\n<ul>\n{items}</ul>\n");
    }
    for (heading, plots) in figures::all(run) {
        page += &format!("<h2>{}</h2>\n<div class=\"plots\">\n{}</div>\n", escape(&heading), plots.concat());
    }
    for (heading, tables) in
        [("Every figure", tables::results(run)), ("The first pass, among the peers' variants", tables::trials(run))]
    {
        let folded =
            |it: &Table| format!("<details><summary>{}</summary>\n{}</details>\n", escape(&it.title), table(it));
        page.extend((!tables.is_empty()).then(|| format!("<h2>{heading}</h2>\n")));
        page.extend(tables.iter().map(folded));
    }
    page + "</body>\n</html>\n"
}

fn table(Table { rows, numbers, .. }: &Table) -> String {
    let mut html = String::from("<div class=\"table\"><table>\n");
    for (index, row) in rows.iter().enumerate() {
        let tag = if index == 0 { "th" } else { "td" };
        let cell = |(column, text): (usize, &String)| {
            let class = match text {
                _ if numbers.contains(&column) => " class=\"number\"",
                word if word == Verdict::Met.word() => " class=\"met\"",
                word if word == Verdict::Missed.word() => " class=\"missed\"",
                _ => "",
            };
            format!("<{tag}{class}>{}</{tag}>", escape(text))
        };
        html += &format!("<tr>{}</tr>\n", row.iter().enumerate().map(cell).collect::<String>());
    }
    html + "</table></div>\n"
}
