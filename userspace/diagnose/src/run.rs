//! Sorting records into the runs that they are of.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};

use braid_observe::record::{IS_GONE, Operation, Record};
use braid_observe::status::{Peer, PeerState};

/// The latest record of each endpoint of one run, in rank order.
pub struct Run {
    pub id: String,
    pub records: Vec<Record>,
    /// The groups that the job had before this one, as with an elastic restart; the newest first.
    pub earlier: Vec<Run>,
}

/// What tells one group from another on every rank: its channel and its members.
pub type GroupKey<'a> = (u32, &'a [usize]);

/// One rank's part in a group.
pub struct Member<'a> {
    pub rank: usize,
    pub record: &'a Record,
    /// Its recent collectives, by sequence number.
    pub collectives: BTreeMap<u64, &'a Operation>,
    pub begun: u64,
}

/// By its host's clock, so good only for choosing which run to look at.
pub fn written_unix_us(record: &Record) -> u64 {
    record.opened_unix_us.saturating_add(record.status.uptime_us)
}

impl Run {
    pub fn world(&self) -> Option<usize> {
        self.records.iter().filter_map(|record| record.status.endpoint.world).max()
    }

    pub fn ranks(&self) -> impl Iterator<Item = usize> {
        self.records.iter().filter_map(|record| record.status.endpoint.rank)
    }

    pub fn of_rank(&self, rank: usize) -> Option<&Record> {
        let at = self.records.binary_search_by_key(&Some(rank), |record| record.status.endpoint.rank).ok()?;
        Some(&self.records[at])
    }

    pub fn ranks_without_record(&self) -> Vec<usize> {
        (0..self.world().unwrap_or(0)).filter(|&rank| self.of_rank(rank).is_none()).collect()
    }

    pub fn written_unix_us(&self) -> u64 {
        self.records.iter().map(written_unix_us).max().unwrap_or(0)
    }

    /// "rank 2 (node7, 10.0.0.7:5000)", as far as any record knows.
    pub fn locate(&self, rank: usize) -> String {
        let own = self.of_rank(rank).map(|record| &record.status.endpoint);
        let mut peers = self.records.iter().flat_map(|record| &record.status.peers);
        match own.map(|own| format!("pid {} on {}, {}", own.pid, own.host, own.address)) {
            Some(place) => format!("rank {rank} ({place})"),
            None => match peers.find(|peer| peer.rank == Some(rank)) {
                Some(peer) => format!("rank {rank} ({})", peer.address),
                None => format!("rank {rank}"),
            },
        }
    }

    /// Each group, with those of its members whose records know of it.
    pub fn groups(&self) -> BTreeMap<GroupKey<'_>, Vec<Member<'_>>> {
        let mut groups: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for record in &self.records {
            let Some(rank) = record.status.endpoint.rank else { continue };
            let mut collectives = vec![BTreeMap::new(); record.groups.len()];
            for operation in &record.recent {
                collectives[operation.group].extend(operation.sequence.map(|sequence| (sequence, operation)));
            }
            for (group, collectives) in record.groups.iter().zip(collectives) {
                let members = groups.entry((group.channel, &group.members[..])).or_default();
                members.push(Member { rank, record, collectives, begun: group.begun });
            }
        }
        groups
    }
}

/// Sets of names, each known by one of them.
#[derive(Default)]
struct Families(HashMap<String, String>);

impl Families {
    fn head(&self, name: &str) -> String {
        std::iter::successors(Some(name), |name| self.0.get(*name).map(String::as_str)).last().unwrap_or(name).into()
    }

    fn unite(&mut self, one: &str, other: &str) {
        let (one, other) = (self.head(one), self.head(other));
        if one != other {
            self.0.insert(one.clone().max(other.clone()), one.min(other));
        }
    }
}

/// Word of a peer's end often comes from another, and fails a rank before its own connection shows anything. Word of silence
/// is left alone, since that may be between those two only.
fn mark_reported_gone(record: &mut Record) {
    let failure = record.failure.as_deref().unwrap_or_default();
    let is_named = |peer: &&mut Peer| failure.contains(&format!("({}) {IS_GONE}", peer.address));
    // A second peer at that address is a replacement, and the failure does not say which is which.
    if let [peer] = &mut record.status.peers.iter_mut().filter(is_named).collect::<Vec<_>>()[..]
        && matches!(peer.state, PeerState::Connecting | PeerState::Open | PeerState::Ended)
    {
        peer.state = PeerState::Gone;
    }
}

/// The newest first. Ranks that met share a job id. Those that never did are together if they miss the same ranks of
/// the same world, and endpoints without ranks, such as NCCL's, if they are connected.
pub fn separate(mut records: Vec<Record>) -> Vec<Run> {
    records.iter_mut().for_each(mark_reported_gone);
    let mut families = Families::default();
    for status in records.iter().map(|record| &record.status).filter(|status| status.endpoint.rank.is_none()) {
        status.peers.iter().for_each(|peer| families.unite(&status.endpoint.id, &peer.id));
    }
    let mut runs: BTreeMap<String, Vec<Record>> = BTreeMap::new();
    for record in records {
        let endpoint = &record.status.endpoint;
        let key = match (&endpoint.job, endpoint.world) {
            (Some(job), _) => job.clone(),
            (None, Some(world)) => format!("{world} {:?} {}", record.never_joined, record.failure.is_some()),
            (None, None) => families.head(&endpoint.id),
        };
        runs.entry(key).or_default().push(record);
    }
    let run = |mut records: Vec<Record>| {
        let who = |record: &Record| {
            let endpoint = &record.status.endpoint;
            (endpoint.rank, endpoint.rank.is_none().then(|| endpoint.id.clone()))
        };
        records.sort_by_cached_key(|record| (who(record), Reverse(written_unix_us(record))));
        records.dedup_by_key(|record| who(record));
        let first = &records[0].status.endpoint;
        Run { id: first.job.clone().unwrap_or_else(|| first.id.clone()), records, earlier: Vec::new() }
    };
    let mut runs: Vec<_> = runs.into_values().map(run).collect();
    runs.sort_by_key(|run| Reverse(run.written_unix_us()));
    join_successors(runs)
}

/// Groups are of one run if they share a launcher or a process, or if an elastic one still knows a rank of the other.
fn join_successors(groups: Vec<Run>) -> Vec<Run> {
    let mut families = Families::default();
    for (group, status) in groups.iter().flat_map(|group| group.records.iter().map(move |it| (group, &it.status))) {
        let peers = status.peers.iter().filter(|_| status.endpoint.is_elastic).map(|peer| &peer.id);
        let own = status.endpoint.origin.iter().chain(status.endpoint.is_elastic.then_some(&status.endpoint.id));
        own.chain(peers).for_each(|name| families.unite(&group.id, name));
    }
    let mut runs: Vec<Run> = Vec::new();
    for group in groups {
        match runs.iter_mut().find(|run| families.head(&run.id) == families.head(&group.id)) {
            Some(run) => run.earlier.push(group),
            None => runs.push(group),
        }
    }
    runs
}
