//! All-reduce in two levels: each cluster sums by a ring, each share is summed across the clusters by the ranks that
//! hold it, and each cluster hands the shares round. Clusters need not be equal.

use std::collections::BTreeSet;

use braid::Rank;

use super::{Layout, Span, Steps, Team, doubling, ring};

pub(super) fn all_reduce(steps: &mut Steps, layout: &Layout, rank: Rank, span: Span) {
    let clusters: Vec<&[Rank]> = match &layout.clusters[..] {
        // With no locality known, a square grid takes the fewest steps.
        [all] => all.chunks(all.len().isqrt()).collect(),
        several => several.iter().map(Vec::as_slice).collect(),
    };
    let team = Team::new(clusters.iter().find(|cluster| cluster.contains(&rank)).expect("clusters cover all"), rank);
    let sizes: BTreeSet<_> = clusters.iter().map(|cluster| cluster.len()).collect();
    let counts: Vec<_> = clusters.iter().map(|cluster| cluster.len() as u32).collect();
    // A lap is handed round only after the next has been summed, so that both levels are busy at once.
    let mut summed: Option<Vec<Span>> = None;
    for lap in steps.laps(span, sizes.last().copied().unwrap_or(1)) {
        let shares: Vec<_> = lap.parts(team.size()).collect();
        ring::reduce_shares(steps, team, &shares);
        // No cluster's cut falls inside a slice, so a slice has one holder in each.
        let (own, ends) = (shares[team.own], sizes.iter().flat_map(|&size| lap.parts(size)).map(Span::end));
        let mut start = own.start;
        for end in ends.filter(|end| (own.start + 1..=own.end()).contains(end)).collect::<BTreeSet<_>>() {
            let holder = |cluster: &&[Rank]| cluster[lap.parts(cluster.len()).filter(|s| s.end() < end).count()];
            let holders: Vec<_> = clusters.iter().map(holder).collect();
            let across = if holders.len().is_power_of_two() { doubling::halving_all_reduce } else { ring::all_reduce };
            across(
                steps,
                Team { counts: &counts, ..Team::new(&holders, rank) },
                Span { start, len: end - start, ..own },
            );
            start = end;
        }
        summed.replace(shares).into_iter().for_each(|shares| ring::spread_shares(steps, team, &shares));
    }
    summed.into_iter().for_each(|shares| ring::spread_shares(steps, team, &shares));
}
