//! Two saved runs side by side.

use std::path::Path;

use anyhow::{Result, anyhow, ensure};
use braid_results::{Run, Series};
use braid_text::printable;
use braid_text::show;

pub fn compare(first: &Path, second: &Path) -> Result<String> {
    let (a, b) = (load(first)?, load(second)?);
    Ok(format!("A: {}\nB: {}\n\n{}", describe(first, &a), describe(second, &b), table(&a, &b)?))
}

fn load(path: &Path) -> Result<Run> {
    let run = braid_results::read_text(path).and_then(|text| braid_results::parse(&text));
    run.map_err(|error| anyhow!(printable(&format!("cannot read {}: {error:#}", path.display()))))
}

fn describe(path: &Path, run: &Run) -> String {
    let machine = run.machines.first().map(|it| format!("{} cores of {}, Linux {}", it.cores, it.cpu, it.kernel));
    let started = Some(run.started.clone()).filter(|started| !started.is_empty());
    let facts = [Some(path.display().to_string()), started, machine, (!run.complete).then(|| "cut short".into())];
    printable(&facts.into_iter().flatten().collect::<Vec<_>>().join(", "))
}

fn case(series: &Series) -> (&str, &str, usize, u64) {
    (&series.network, &series.op, series.world, series.bytes)
}

/// Each series with its counterpart: the same contender's, or the other side's only one if it is the only one too. So
/// one link's lines can be compared with another's.
fn pair_up<'a>(a: &[&'a Series], b: &[&'a Series]) -> Vec<[Option<&'a Series>; 2]> {
    let is_alone = |all: &[&Series], series: &Series| all.iter().filter(|it| case(it) == case(series)).count() == 1;
    let (mut rows, mut unmatched) = (Vec::new(), b.to_vec());
    for &ours in a {
        let is_counterpart = |theirs: &&Series| {
            theirs.key() == ours.key() || (case(theirs) == case(ours) && is_alone(a, ours) && is_alone(b, theirs))
        };
        rows.push([Some(ours), unmatched.iter().position(is_counterpart).map(|index| unmatched.remove(index))]);
    }
    rows.extend(unmatched.into_iter().map(|theirs| [None, Some(theirs)]));
    rows
}

fn table(a: &Run, b: &Run) -> Result<String> {
    let pairs = pair_up(&a.best(), &b.best());
    ensure!(
        pairs.iter().any(|[a, b]| a.is_some() && b.is_some()),
        "the runs have no case in common; compare the same network, operation, ranks and size"
    );
    let heading =
        ["network", "operation", "what", "ranks", "size", "A time", "B time", "A algbw", "B algbw", "B's speed", ""];
    let mut rows = vec![heading.map(String::from).to_vec()];
    rows.extend(pairs.into_iter().filter_map(row));
    if rows[1..].iter().all(|row| row[0].is_empty()) {
        rows.iter_mut().for_each(|row| drop(row.remove(0)));
    }
    let last = rows[0].len() - 1;
    Ok(braid_text::table(&rows, last - 7..last).join("\n") + "\n")
}

fn row(sides @ [a, b]: [Option<&Series>; 2]) -> Option<Vec<String>> {
    let either = a.or(b)?;
    let what = match b.filter(|b| b.contender != either.contender) {
        Some(b) => format!("{} / {}", either.contender, b.contender),
        None => either.contender.clone(),
    };
    let both = |cell: fn(&Series) -> String| sides.map(|side| side.map_or("-".into(), cell));
    let verdict = match a.zip(b) {
        None => ["-".into(), format!("only in {}", if a.is_some() { "A" } else { "B" })],
        Some((a, b)) => {
            let (is_repeated, a, b) = (a.samples.len() > 1 && b.samples.len() > 1, a.time_us(), b.time_us());
            let note = match (b.most < a.least, b.least > a.most) {
                _ if !is_repeated => "",
                (true, _) => "faster in every round",
                (_, true) => "slower in every round",
                _ => "within the spread",
            };
            [format!("{:.2}x", a.median / b.median), note.into()]
        }
    };
    let place = [either.network.clone(), either.op.clone(), what, either.world.to_string(), show::size(either.bytes)];
    let figures = [both(|it| show::time(it.time_us().median)), both(|it| show::rate(it.gbit().median)), verdict];
    Some(place.iter().chain(figures.as_flattened()).cloned().collect())
}
