//! A real sshd on each of a lab's hosts, with keys and a home directory that last for one test.

use std::fs;
use std::net::TcpStream;
use std::path::Path;
use std::process::Command;

use braid_tests::{Testbed, eventually};
use tempfile::TempDir;
use xtask::lab::Settings;
use xtask::process::{Background, find_program, output_of};

use crate::braid;

pub struct Cluster {
    _servers: Vec<Background>,
    directory: TempDir,
    pub testbed: Testbed,
}

impl Cluster {
    /// Hosts are known to ssh alone, as `node0` and so on. sshd's limits on connections are its defaults.
    pub fn start(settings: Settings) -> Cluster {
        let testbed = Testbed::with(settings);
        let directory = tempfile::tempdir().unwrap();
        let home = directory.path().display();
        let mut keygen = Command::new("ssh-keygen");
        output_of(keygen.args(["-q", "-t", "ed25519", "-N", "", "-f"]).arg(directory.path().join("key")), "").unwrap();
        let public = fs::read_to_string(directory.path().join("key.pub")).unwrap();
        fs::write(directory.path().join("known"), format!("* {public}")).unwrap();
        // sshd's unprivileged half is confined to this empty directory, which its service would make.
        fs::create_dir_all("/run/sshd").unwrap();

        // The default key exchange costs ten times as much.
        let mut client =
            format!("IdentityFile {home}/key\nUserKnownHostsFile {home}/known\nKexAlgorithms curve25519-sha256\n");
        let mut servers = Vec::new();
        for host in 0..settings.host_count() {
            let address = testbed.lab().address(host).unwrap();
            client += &format!("Host node{host}\nHostName {address}\n");
            let config = directory.path().join(format!("sshd{host}"));
            let server = format!(
                "ListenAddress {address}\nHostKey {home}/key\nAuthorizedKeysFile {home}/key.pub\nPidFile none\n\
                 StrictModes no\nUsePAM yes\nPasswordAuthentication no\nKbdInteractiveAuthentication no\n\
                 SetEnv HOME={home} XDG_CACHE_HOME={home}/cache{host}\n"
            );
            fs::write(&config, server).unwrap();
            let mut sshd = testbed.lab().command(host, find_program("sshd").unwrap()).unwrap();
            servers.push(Background::start(sshd.arg("-D").arg("-f").arg(config)).unwrap());
            eventually("sshd listens", || testbed.on_host(host, || TcpStream::connect((address, 22)).is_ok()));
        }
        fs::write(directory.path().join("ssh"), client).unwrap();
        Cluster { _servers: servers, directory, testbed }
    }

    /// Which every host shares, and in which the ranks run.
    pub fn directory(&self) -> &Path {
        self.directory.path()
    }

    /// `braid launch ARGUMENTS` on host 0.
    pub fn launch(&self, arguments: &str) -> Command {
        let mut command = braid(&self.testbed, 0, &format!("launch --grace 1 {arguments}"));
        command.env("BRAID_SSH", format!("ssh -F {}/ssh", self.directory().display()));
        command.current_dir(self.directory());
        command
    }
}
