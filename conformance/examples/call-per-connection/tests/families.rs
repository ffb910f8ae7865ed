//! Shows that the services and autograd need nothing of an agent but its trait.

use call_per_connection::CallPerConnection;
use gradwire::runtime::Tokio;
use gradwire_conformance::{Subject, verdicts};

const FAMILIES: [&str; 8] =
    ["agent", "nested", "cleanup", "sync", "reinit", "refs", "streams", "gradients"];

fn main() {
    let subject = Subject::agent("agent", CallPerConnection::default).on("tokio", Tokio::start);
    let is_in = |name: &str, family: &str| name.starts_with(&format!("agent::tokio::{family}::"));
    let verdicts = verdicts([subject], |name| FAMILIES.iter().any(|family| is_in(name, family)));

    for verdict in &verdicts {
        verdict
            .failure
            .iter()
            .for_each(|failure| println!("{} failed:\n{failure}\n", verdict.name));
    }
    for family in FAMILIES {
        let cases = verdicts.iter().filter(|verdict| is_in(&verdict.name, family));
        let (passed, failed): (Vec<_>, Vec<_>) = cases.partition(|case| case.failure.is_none());
        println!("{family}: {} passed, {} failed", passed.len(), failed.len());
        assert!(!passed.is_empty() && failed.is_empty(), "the family `{family}` does not pass");
    }
}
