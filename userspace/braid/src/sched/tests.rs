//! The hub against callers that have the key and still misbehave.

use std::time::{Duration, Instant};

use mio::Poll;

use super::line::{Line, News, Trouble};
use super::message::{Join, Name, Orders, Priority, Reply, Report, Request};
use super::{Caller, Event, Hub};

const KEY: Option<&str> = Some("key");

struct Rig {
    hub: Hub<'static>,
    poll: Poll,
    events: Vec<(Caller, Event)>,
    deadline: Instant,
}

impl Rig {
    fn new() -> Self {
        let hub = Hub::listen(([127, 0, 0, 1], 0).into(), KEY).unwrap();
        Self { hub, poll: Poll::new().unwrap(), events: Vec::new(), deadline: Instant::now() + Duration::from_secs(60) }
    }

    fn step(&mut self) {
        assert!(Instant::now() < self.deadline, "waited in vain");
        self.events.extend(self.hub.wait(Duration::from_millis(1)).unwrap());
    }

    fn hear(&mut self, line: &mut Line) -> Result<News, Trouble> {
        loop {
            match line.hear(&self.poll)? {
                Some(news) => return Ok(news),
                None => self.step(),
            }
        }
    }

    fn greeted(&mut self) -> Line {
        let mut line = Line::dial(&self.hub.address().unwrap().to_string(), KEY, 0).unwrap();
        assert!(matches!(self.hear(&mut line), Ok(News::Greeted)));
        line
    }

    fn joined(&mut self, name: u64) -> (Line, Caller) {
        let mut line = self.greeted();
        let ip = [127, 0, 0, 1].into();
        line.send(&Request::Join(Join { name: Name(name), process: 0, ip, job: None, gpus: 1, compute: None }));
        line.send(&Request::Report(Report::default()));
        assert!(matches!(self.hear(&mut line), Ok(News::Reply(Reply::Heard))));
        (line, self.events.last().unwrap().0)
    }
}

#[test]
fn an_endpoint_that_calls_again_takes_its_own_place() {
    let mut rig = Rig::new();
    let ((mut old, first), _new) = (rig.joined(1), rig.joined(1));
    assert!(rig.events.contains(&(first, Event::Left("it called again"))) && rig.hear(&mut old).is_err());
}

#[test]
fn a_report_before_the_join_ends_the_connection_unheard() {
    let mut rig = Rig::new();
    let mut line = rig.greeted();
    line.send(&Request::Report(Report::default()));
    assert!(rig.hear(&mut line).is_err() && rig.events.is_empty());
}

#[test]
fn an_endpoint_that_does_not_read_holds_nobody_up_and_later_gets_the_latest_orders() {
    let mut rig = Rig::new();
    let (mut deaf, caller) = rig.joined(1);
    // 64 MiB in all, which is far more than a socket takes.
    let bulky = Orders { class: None, paths: vec![(Name(2), vec![65_535; 256]); 256] };
    (0..170).for_each(|_| rig.hub.order(caller, bulky.clone()));
    let last = Orders { class: Some(Priority::High), paths: Vec::new() };
    rig.hub.order(caller, last.clone());
    let _other = rig.joined(2);
    let mut stale = 0;
    while !matches!(rig.hear(&mut deaf).unwrap(), News::Reply(Reply::Orders(orders)) if orders == last) {
        deaf.send(&Request::Report(Report::default()));
        stale += 1;
    }
    assert!(stale < 170, "{stale}");
}
