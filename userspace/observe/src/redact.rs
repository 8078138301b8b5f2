//! Text that leaves the process holds no secret.

use std::fmt::Display;

use sha2::{Digest, Sha256};

/// Characters kept of a name or a cause.
const TEXT_MAX: usize = 1000;

/// Stands for one endpoint, or a set of them, without giving away the secret that lets its holder connect.
pub(crate) fn fingerprint(addresses: impl IntoIterator<Item = impl Display>) -> String {
    let hash = |hash: Sha256, address| hash.chain_update(format!("{address}\n"));
    let digest = addresses.into_iter().fold(Sha256::new_with_prefix("braid observe\n"), hash).finalize();
    digest[..6].iter().map(|byte| format!("{byte:02x}")).collect()
}

/// `text`, cut short, without any word that holds an address of any version of the protocol.
pub(crate) fn without_secrets(text: &str) -> String {
    let begins_address = |rest: &str| {
        let after = rest.trim_start_matches(|c: char| c.is_ascii_digit());
        after.len() < rest.len() && after.starts_with('/')
    };
    let is_secret = |word: &str| word.split("braid").skip(1).any(begins_address);
    let words: Vec<_> = text.split(' ').map(|word| if is_secret(word) { "(an address)" } else { word }).collect();
    words.join(" ").chars().take(TEXT_MAX).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_in_a_cause_is_hidden() {
        let cause = "rank 1 gave \"braid9/10.0.0.1:5/6/00000000000012ab/0\" to /opt/braid/bin";
        assert_eq!(without_secrets(cause), "rank 1 gave (an address) to /opt/braid/bin");
    }
}
