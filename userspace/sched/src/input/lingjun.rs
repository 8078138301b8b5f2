//! The tables of Alibaba's Lingjun 2023 data set: `topo.csv`, `job.csv` and `worker.csv`.
//!
//! A value that cannot be read is an error. Rows that are sound but cannot be replayed, such as jobs that never ran or
//! hosts that `topo.csv` lacks, are part of any recorded trace: they are left out, and counted in a note.

use std::collections::BTreeMap;

use serde_json::Value;

use super::date::Dates;
use super::record::Record;
use super::{InputError, jobs, values};
use crate::trace::{HOSTS_MAX, Model, Trace, TraceJob, Worker};

/// Hosts are numbered by their rows; pods and leaves in the order of their names.
pub(super) struct Hosts<'a> {
    numbers: BTreeMap<&'a str, usize>,
    pub leaf_of_host: Vec<usize>,
    pub pod_of_leaf: Vec<usize>,
}

impl<'a> Hosts<'a> {
    pub fn read(rows: &'a [Record<'_>]) -> Result<Self, InputError> {
        if let Some(row) = rows.get(HOSTS_MAX) {
            return Err(row.error(&format!("there are over {HOSTS_MAX} hosts; give a part of the cluster")));
        }
        let (mut numbers, mut places) = (BTreeMap::new(), Vec::new());
        for (number, row) in rows.iter().enumerate() {
            if let Some(earlier) = numbers.insert(row.require_text("ip")?, number) {
                return Err(row.error_at("ip", &format!("so it is on line {}; remove one", rows[earlier].line)));
            }
            // The names of leaves repeat from pod to pod.
            let name = |column| row.require_text(column).map(str::to_lowercase);
            places.push(((name("dsw")?, name("psw")?), name("asw")?));
        }
        let mut leaves = places.clone();
        leaves.sort();
        leaves.dedup();
        let pods = leaves.chunk_by(|a, b| a.0 == b.0).enumerate();
        Ok(Self {
            numbers,
            leaf_of_host: places.iter().map(|place| leaves.partition_point(|leaf| leaf < place)).collect(),
            pod_of_leaf: pods.flat_map(|(pod, leaves)| std::iter::repeat_n(pod, leaves.len())).collect(),
        })
    }
}

/// For each remark, how many rows it applies to, and where the first is.
#[derive(Default)]
struct Remarks(BTreeMap<&'static str, (usize, String)>);

impl Remarks {
    fn add(&mut self, remark: &'static str, row: &Record<'_>) {
        self.0.entry(remark).or_insert_with(|| (0, format!("{}, line {}", row.source.name, row.line))).0 += 1;
    }

    fn lines(&self) -> Vec<String> {
        self.0.iter().map(|(remark, (rows, first))| format!("{remark}: {rows} (first at {first})")).collect()
    }
}

#[derive(Clone, Default)]
struct Placement {
    gpus_by_host: BTreeMap<usize, usize>,
    has_unknown_host: bool,
}

pub(super) fn add(
    trace: &mut Trace,
    hosts: &Hosts<'_>,
    jobs: &[Record<'_>],
    workers: &[Record<'_>],
) -> Result<(), InputError> {
    let (mut remarks, mut numbers, host_gpus) = (Remarks::default(), BTreeMap::new(), trace.topology.host.gpus);
    for (number, row) in jobs.iter().enumerate() {
        numbers.entry(row.require_text("job_name")?).or_insert(number);
    }
    let mut placements = vec![Placement::default(); jobs.len()];
    for row in workers {
        let gpus = row.get("res", |text| gpus(text, host_gpus))?.unwrap_or(0);
        match (numbers.get(row.require_text("job_name")?), row.text("host_ip").map(|ip| hosts.numbers.get(ip))) {
            (None, _) => remarks.add("workers left out, whose job is not in job.csv", row),
            (_, None) => remarks.add("workers left out, which have no host", row),
            _ if gpus == 0 => remarks.add("workers left out, which have no GPU", row),
            (Some(&job), Some(None)) => placements[job].has_unknown_host = true,
            (Some(&job), Some(Some(&host))) => *placements[job].gpus_by_host.entry(host).or_default() += gpus,
        }
    }
    let (mut kept, mut dates) = (Vec::new(), Dates::default());
    for (number, (row, placement)) in jobs.iter().zip(placements).enumerate() {
        let name = row.require_text("job_name")?;
        let left_out = match lifetime(row, &mut dates)? {
            _ if numbers[name] != number => "jobs left out, whose name an earlier row has",
            Err(remark) => remark,
            Ok(_) if placement.has_unknown_host => "jobs left out, which have a host that is not in topo.csv",
            Ok(_) if placement.gpus_by_host.is_empty() => "jobs left out, which have no worker with a GPU",
            Ok((start, end)) => {
                if placement.gpus_by_host.values().any(|&gpus| gpus > host_gpus) {
                    remarks.add("jobs cut down to the GPUs that a host has", row);
                }
                let seats = placement.gpus_by_host.iter().map(|(&host, &gpus)| Worker::new(host, gpus.min(host_gpus)));
                let mut workers: Vec<_> = seats.collect();
                // The tables give no ring, so it is taken to be one that leaves each leaf and pod once.
                workers.sort_by_key(|worker| hosts.leaf_of_host[worker.host]);
                let gpus = workers.iter().map(|worker| worker.gpus).sum();
                let model = row.text("model").and_then(|name| Model::named(name, gpus)).unwrap_or(Model::by_size(gpus));
                let (workload, assumed) = jobs::workload(row, Some(model), &workers)?;
                trace.jobs.push(TraceJob { name: name.into(), workers, workload, assumed, start, end });
                kept.push(row);
                continue;
            }
        };
        remarks.add(left_out, row);
    }
    let Some(first) = trace.jobs.iter().map(|job| job.start).reduce(f64::min) else {
        return Err(InputError::new(format!("no job is left to schedule; {}", remarks.lines().join("; "))));
    };
    trace.jobs.iter_mut().for_each(|job| (job.start, job.end) = (job.start - first, job.end - first));
    for (job, _) in trace.seat() {
        remarks.add("jobs that start on GPUs still in use, and are taken to share them at no cost", kept[job]);
    }
    trace.notes.extend(remarks.lines());
    Ok(())
}

/// Its start and end, or why it has none.
fn lifetime(row: &Record<'_>, dates: &mut Dates) -> Result<Result<(f64, f64), &'static str>, InputError> {
    let mut time = |column| row.get(column, |text| dates.read(text));
    let runs_on = row.text("status").is_none_or(|status| status.eq_ignore_ascii_case("running"));
    Ok(match (time("gmt_job_running")?, time("gmt_job_finished")?.or(time("gmt_job_stopped")?)) {
        (None, _) => Err("jobs left out, which never ran"),
        (Some(start), None) if runs_on => Ok((start, f64::INFINITY)),
        (Some(_), None) => Err("jobs left out, which are over but have no end"),
        (Some(start), Some(end)) if end > start => Ok((start, end)),
        (Some(start), Some(end)) if end == start => Err("jobs left out, which ended as they started"),
        _ => return Err(row.error_at("gmt_job_running", "that is after the job's end; correct one of them")),
    })
}

/// The GPUs in a worker's Kubernetes resources.
fn gpus(text: &str, host_gpus: usize) -> Result<usize, String> {
    let resources: BTreeMap<String, Value> =
        serde_json::from_str(text).map_err(|_| r#"write a JSON object, such as {"nvidia.com/gpu":"8"}"#)?;
    let other_vendor = resources.iter().find(|(name, _)| name.to_lowercase().ends_with("/gpu")).map(|(_, it)| it);
    let Some(amount) = resources.get("nvidia.com/gpu").or(other_vendor) else { return Ok(0) };
    values::count(0, host_gpus)(&amount.as_str().map_or_else(|| amount.to_string(), String::from))
        .map_err(|fix| format!("for the GPUs {fix}, or set gpus under [hosts] in a TOML file"))
}
