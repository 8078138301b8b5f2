//! Rewrites a schedule for buffers that are on a device. The messages stay as they were, and so does every sum.
//!
//! Each buffer has a copy on the host, which messages leave from and land in. Bytes go up when they arrive, and come down
//! only if the device has changed them since, so what a rank only forwards never returns from the device.

use super::{Action, Span, Step};

pub(crate) fn offloaded(steps: Vec<Step>) -> Vec<Step> {
    // Spans whose copy on the host is current.
    let (mut list, mut current) = (Vec::new(), Vec::<Span>::new());
    for Step { action, span } in steps {
        let mut add = |action, span| list.push(Step { action, span });
        if let Action::Send(_) = action {
            for stale in current.iter().fold(vec![span], |stale, &known| without(stale, known)) {
                add(Action::Copy(stale.on_device()), stale);
                current.push(stale);
            }
            add(action, span);
            continue;
        }
        current = without(current, span);
        match action {
            Action::Receive(_) => {
                add(action, span);
                add(Action::Copy(span), span.on_device());
                current.push(span);
            }
            Action::Reduce(peer, counts) => {
                add(Action::Receive(peer), span);
                add(Action::Combine(span, counts), span.on_device());
            }
            Action::Copy(from) => add(Action::Copy(from.on_device()), span.on_device()),
            Action::Fold(from) => add(Action::Fold(from.on_device()), span.on_device()),
            Action::Send(_) | Action::Combine(..) => unreachable!("no schedule has this here"),
        }
    }
    list
}

fn without(spans: Vec<Span>, gone: Span) -> Vec<Span> {
    let cut = |span: Span| {
        let [start, end] = match span.buffer == gone.buffer {
            true => [gone.start, gone.end()].map(|at| at.clamp(span.start, span.end())),
            false => [span.end(); 2],
        };
        [Span { len: start - span.start, ..span }, Span { start: end, len: span.end() - end, ..span }]
    };
    spans.into_iter().flat_map(cut).filter(|span| span.len > 0).collect()
}
