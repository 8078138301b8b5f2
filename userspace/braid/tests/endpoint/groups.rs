//! Groups that share an endpoint.

use std::sync::Arc;

use braid::{Group, Rank};

use super::*;

fn job(world: usize) -> Vec<Group> {
    let endpoints: Vec<_> = (0..world).map(|_| Arc::new(endpoint())).collect();
    let members: Vec<_> = endpoints.iter().enumerate().map(|(rank, end)| (Rank(rank), end.address())).collect();
    endpoints.into_iter().map(|end| Group::over(end, &members).unwrap()).collect()
}

#[test]
fn a_subgroup_renumbers_its_ranks_and_errors_keep_the_jobs_numbers() {
    let job = job(3);
    let part = job[0].subgroup(&[Rank(2), Rank(0)]).unwrap();
    assert_eq!((part.rank(), part.world(), part.job_rank(Rank(0))), (Rank(1), 2, Some(Rank(2))));
    let waiting = part.connection(Rank(0)).unwrap().channel(0).recv(0, Region::default());
    job[2].endpoint().abort("out of memory");
    assert!(fails(waiting).to_string().starts_with("rank 2 ("));
}

#[test]
fn a_subgroup_must_hold_this_rank_and_each_member_once() {
    let job = job(2);
    for (ranks, cause) in
        [(&[1][..], "not in the group"), (&[0, 1, 1], "rank 1 is in the group twice"), (&[0, 2], "to rank 2")]
    {
        let error = job[0].subgroup(&ranks.iter().copied().map(Rank).collect::<Vec<_>>()).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}
