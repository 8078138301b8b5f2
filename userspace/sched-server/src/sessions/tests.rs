//! Clients that have the key and still misbehave.

use std::time::{Duration, Instant};

use braid_control::{ClientId, Connection, Error};
use braid_sched_client::message::{Join, Name, Orders, PROTOCOL, Priority, Reply, Report, Request};

use super::{Event, Sessions};

struct Rig {
    sessions: Sessions,
    events: Vec<(ClientId, Event)>,
    deadline: Instant,
}

impl Rig {
    fn new() -> Self {
        let sessions = Sessions::listen(([127, 0, 0, 1], 0).into(), &["key".into()]).unwrap();
        Self { sessions, events: Vec::new(), deadline: Instant::now() + Duration::from_secs(60) }
    }

    fn step(&mut self) {
        assert!(Instant::now() < self.deadline, "waited in vain");
        self.events.extend(self.sessions.wait(Duration::from_millis(1)).unwrap());
    }

    fn hear(&mut self, connection: &mut Connection) -> Result<Reply, Error> {
        loop {
            match connection.try_receive()? {
                Some(news) => return Ok(news),
                None => self.step(),
            }
        }
    }

    fn connect(&mut self) -> Connection {
        Connection::connect(self.sessions.address().unwrap(), &PROTOCOL, &["key".into()]).unwrap()
    }

    fn joined(&mut self, name: u64) -> (Connection, ClientId) {
        let mut connection = self.connect();
        let ip = [127, 0, 0, 1].into();
        connection.send(&Request::Join(Join { name: Name(name), process: 0, ip, job: None, gpus: 1, compute: None }));
        connection.send(&Request::Report(Report::default()));
        assert!(matches!(self.hear(&mut connection), Ok(Reply::Heard)));
        (connection, self.events.last().unwrap().0)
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
    let mut connection = rig.connect();
    connection.send(&Request::Report(Report::default()));
    assert!(matches!(rig.hear(&mut connection), Ok(Reply::Refused(_))) && rig.events.is_empty());
}

#[test]
fn an_endpoint_that_does_not_read_holds_nobody_up_and_later_gets_the_latest_orders() {
    let mut rig = Rig::new();
    let (mut deaf, client) = rig.joined(1);
    // 64 MiB in all, which is far more than a socket takes.
    let bulky = Orders { class: None, paths: vec![(Name(2), vec![65_535; 256]); 256] };
    (0..170).for_each(|_| rig.sessions.order(client, bulky.clone()));
    let last = Orders { class: Some(Priority::High), paths: Vec::new() };
    rig.sessions.order(client, last.clone());
    let _other = rig.joined(2);
    let mut stale = 0;
    while !matches!(rig.hear(&mut deaf).unwrap(), Reply::Orders(orders) if orders == last) {
        deaf.send(&Request::Report(Report::default()));
        stale += 1;
    }
    assert!(stale < 170, "{stale}");
}
