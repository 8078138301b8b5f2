//! Measures how engines scale: two on two cores, against two processes that have one each. The link is shared memory.
//!
//! `cargo run --release -p braid --example shards`. Each core has the sending and the receiving end of one engine.

use std::collections::VecDeque;
use std::error::Error;
use std::process::{Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use braid::{Config, Endpoint, Region, Transfer};
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;

const ROUNDS: usize = 9;
const WARM_UP: Duration = Duration::from_millis(200);
const TIMED: Duration = Duration::from_secs(1);
/// For each engine, so that each core moves the same either way.
const MESSAGE: usize = 4 << 20;
const WINDOW: usize = 8;

type Outcome<T> = Result<T, Box<dyn Error + Send + Sync>>;

fn pin(cores: &[usize]) -> Outcome<()> {
    let mut set = CpuSet::new();
    cores.iter().try_for_each(|&core| set.set(core))?;
    Ok(sched_setaffinity(Pid::from_raw(0), &set)?)
}

/// Keeps a window of transfers posted until the time is up, and returns the bytes of those that ended after the warm-up.
fn pump(core: usize, began: Instant, buffers: Vec<Region>, post: impl Fn(Region) -> Transfer) -> Outcome<usize> {
    pin(&[core])?;
    let (mut window, mut bytes): (VecDeque<_>, _) = (buffers.into_iter().map(&post).collect(), 0);
    while let Some(oldest) =
        window.pop_front_if(|oldest| oldest.wait_for((WARM_UP + TIMED).saturating_sub(began.elapsed())))
    {
        let done = oldest.wait()?;
        if [done.region[0], done.region[done.len - 1]] != [1, 1] {
            return Err("a message is wrong".into());
        } else if began.elapsed() >= WARM_UP + TIMED {
            break;
        }
        bytes += if began.elapsed() >= WARM_UP { done.len } else { 0 };
        window.push_back(post(done.region));
    }
    Ok(bytes)
}

/// The Gb/s between two endpoints that have an engine on each of `cores`.
fn stream(cores: &[usize]) -> Outcome<f64> {
    pin(cores)?;
    let mut config = Config::default();
    (config.ifname, config.engines, config.shm) = (Some("lo".into()), cores.len(), Some(true));
    let (from, to) = (Endpoint::listen(&config)?, Endpoint::listen(&config)?);
    let (out, into) = (from.connect(&to.address())?.channel(0), to.connect(&from.address())?.channel(0));
    let buffers = |byte| (0..WINDOW).map(|_| Region::copy_of(&vec![byte; cores.len() * MESSAGE])).collect();
    let (sent, received): (braid::Result<_>, braid::Result<_>) = (buffers(1), buffers(2));
    let began = Instant::now();
    let bytes = thread::scope(|scope| {
        let sender = scope.spawn(|| pump(cores[0], began, sent?, |region| out.send(0, region)));
        let bytes = pump(cores[0], began, received?, |region| into.recv(0, region));
        sender.join().or(Err("the sender panicked"))?.and(bytes)
    })?;
    from.abort("the time is up");
    Ok(8e-9 * bytes as f64 / TIMED.as_secs_f64())
}

/// The summed rate of a process for each set of cores.
fn processes(sets: &[&[usize]]) -> Outcome<f64> {
    let program = std::env::current_exe()?;
    let start = |cores: &&[usize]| {
        Command::new(&program).args(cores.iter().map(usize::to_string)).stdout(Stdio::piped()).spawn()
    };
    let children = sets.iter().map(start).collect::<Result<Vec<_>, _>>()?;
    children.into_iter().map(|child| Ok(String::from_utf8(child.wait_with_output()?.stdout)?.parse::<f64>()?)).sum()
}

fn main() -> Outcome<()> {
    let cores = std::env::args().skip(1).map(|core| core.parse()).collect::<Result<Vec<usize>, _>>()?;
    if !cores.is_empty() {
        print!("{}", stream(&cores)?);
        return Ok(());
    }
    let allowed = sched_getaffinity(Pid::from_raw(0))?;
    let mut cores = (0..CpuSet::count()).filter(|&core| allowed.is_set(core) == Ok(true));
    let (a, b) = cores.next().zip(cores.next()).ok_or("this needs two cores")?;
    let mut ratios = Vec::new();
    for _ in 0..ROUNDS {
        let (engines, apart) = (processes(&[&[a, b]])?, processes(&[&[a], &[b]])?);
        println!("two engines {engines:.1} Gb/s, two processes {apart:.1} Gb/s");
        ratios.push(engines / apart);
    }
    ratios.sort_by(f64::total_cmp);
    println!("median ratio {:.2}", ratios[ROUNDS / 2]);
    Ok(())
}
