//! What `inspect` reports, against what the usual tools say.

use braid_link::LinkChoice::{Auto, Xdp};
use braid_link::{AgentStatus, ProgramOwner, inspect};

use crate::lab::*;
use crate::processes::Office;

#[test]
#[ignore = "needs root"]
fn an_ordinary_user_learns_of_the_nic_its_program_and_the_agent_and_changes_nothing() {
    let (_a, router, b) = routed(4);
    router.sh("ethtool -L to-b tx 3");
    b.sh("ethtool -L eth0 rx 3");
    let office = Office::new();
    let look = |user| {
        b.enter(|| {
            become_user(user, &[]);
            inspect(&office.config(Auto)).unwrap()
        })
    };
    let seen = look(NOBODY);
    assert_eq!(
        (&*seen.interface, &*seen.device, seen.mtu, seen.queues, seen.queues_taken),
        ("eth0", "eth0", MTU, 3, 0)
    );
    assert_eq!((&*seen.driver.unwrap().name, seen.channels.unwrap().max_rx), ("veth", 4));
    let names: Vec<_> = seen.statistics.iter().map(|(name, _)| format!("{name}:")).collect();
    assert!(b.sh("ethtool -S eth0").lines().skip(1).map(|line| line.split_whitespace().next().unwrap()).eq(&names));
    assert_eq!(seen.statistics[0].1.to_string(), b.sh("ethtool -S eth0").split_whitespace().nth(3).unwrap());
    assert_eq!(["rx-gro", "tx-tcp-segmentation"].map(|name| seen.features.contains(&name.into())), [true, false]);
    assert!(!seen.multi_buffer || seen.xdp_features.is_some_and(|features| features.native && !features.zero_copy));
    assert_eq!((seen.program, seen.agent, seen.may_attach), (None, AgentStatus::Absent, false));
    assert_eq!((look(0).may_share, look(0).multi_buffer), (true, seen.multi_buffer));

    let _agent = office.agent(&b);
    assert_eq!(look(NOBODY).agent, AgentStatus::Serves);
    assert!(matches!(look(1000).agent, AgentStatus::Refuses(why) if why.contains("user 1000")));
    assert!(!b.has_program());
    let _link = b.open(Xdp);
    for user in [0, NOBODY] {
        let (seen, id) = (look(user), b.program_id());
        assert_eq!(
            seen.program.map(|found| (found.id, found.native, found.owner)),
            Some((id, true, ProgramOwner::Braid))
        );
        assert_eq!(seen.queues_taken, 1);
    }
}
