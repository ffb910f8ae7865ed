//! `gradwire status`.

use std::env;
use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};

use super::{FAILURE, Result, SUCCESS};
use crate::link::Transport;
use crate::{
    Address, Destination, Error, ErrorKind, Group, Key, RuntimeKind, Snapshot, Worker, WorkerInfo,
};

/// How many of a member's oldest calls the text lists.
const CALLS_SHOWN: usize = 5;

#[derive(clap::Args)]
pub(super) struct Options {
    /// Where the group meets, such as `node1:29500`. For Python, `MASTER_ADDR:MASTER_PORT`.
    address: Address,
    /// The group's name, if it has one.
    #[arg(long, value_name = "NAME")]
    group: Option<String>,
    /// For a group that uses TLS, the folder with `ca.crt`, `tls.crt` and `tls.key`.
    #[arg(long, value_name = "DIR")]
    tls: Option<PathBuf>,
    /// The name that its members' certificates are made out to, if not their IP addresses.
    #[arg(long, value_name = "NAME", requires = "tls")]
    tls_name: Option<String>,
    /// Prints JSON, with up to 1,000 calls for each member and its traffic by peer and function.
    #[arg(long)]
    json: bool,
    /// How long to wait for the group, and then for its members.
    #[arg(long, value_name = "SECONDS", default_value = "5", value_parser = super::seconds)]
    timeout: Duration,
}

type Member = (WorkerInfo, crate::Result<Snapshot>);

pub(super) fn run(options: &Options) -> Result<u8> {
    let members = crate::block_on(visit(options))?;
    let mut out = io::stdout().lock();
    if options.json {
        writeln!(out, "{:#}", json!({"members": Vec::from_iter(members.iter().map(as_json))}))?;
    } else {
        members.iter().try_for_each(|member| write_text(&mut out, member))?;
    }
    let all_answered = members.iter().all(|(_, snapshot)| snapshot.is_ok());
    Ok(if all_answered { SUCCESS } else { FAILURE })
}

async fn visit(options: &Options) -> crate::Result<Vec<Member>> {
    let joined = join(options).await;
    let visitor =
        joined.map_err(|error| error.context(format_args!("cannot visit {}", options.address)))?;

    let roster = visitor.roster();
    let asked = Vec::from_iter(
        roster.iter().map(|member| visitor.snapshot_of(member.within(options.timeout))),
    );
    let mut members = Vec::new();
    for (member, snapshot) in roster.into_iter().zip(asked) {
        members.push((member, snapshot.await));
    }
    visitor.shutdown_within(options.timeout).await?;
    Ok(members)
}

/// A group that has no key refuses a visitor that has one, so the user's key comes second.
async fn join(options: &Options) -> crate::Result<Worker> {
    let others = [RuntimeKind::Smol, RuntimeKind::AsyncStd];
    let runtime = (RuntimeKind::Tokio.start())
        .or_else(|error| others.into_iter().find_map(|kind| kind.start().ok()).ok_or(error))?;
    let tls = tls(options)?;
    let visitor = || crate::worker("status").runtime(runtime.clone()).transports(tls.clone());
    // At a Python program's `MASTER_PORT` there is torch's store, which knows where the group is.
    let published = match options.address.scheme() {
        None | Some("tcp") if tls.is_none() => {
            Group::published_by_python(&runtime, &options.address).await
        }
        _ => None,
    };
    let address = published.as_ref().unwrap_or(&options.address);
    let group = || {
        let group = Group::visit(address.clone()).join_timeout(options.timeout);
        options.group.iter().fold(group, Group::named)
    };
    let refusal = match visitor().join(group()).await {
        Err(error) if error.kind() == ErrorKind::Refused => error,
        outcome => return outcome,
    };
    let is_in_use = |file: &PathBuf| env::var_os("GRADWIRE_KEY").is_none() && file.exists();
    let Some(file) = Key::user_file().ok().filter(is_in_use) else { return Err(refusal) };
    let with_key = async { visitor().key(Key::for_user()?).join(group()).await };
    with_key.await.map_err(|error| {
        let (refusal, file) = (refusal.message(), file.display());
        error.context(format_args!("\nwith no key: {refusal}\nwith the key in {file}"))
    })
}

fn tls(options: &Options) -> crate::Result<Option<Arc<dyn Transport>>> {
    let invalid = |message| Err(Error::new(ErrorKind::Invalid, message));
    match &options.tls {
        None if options.address.scheme() == Some("tls") => {
            invalid("`tls://` needs certificates: give their folder with `--tls`")
        }
        None => Ok(None),
        #[cfg(feature = "tls")]
        Some(folder) => {
            let tls = crate::tcp::Tls::from_dir(folder)?;
            let tls = options.tls_name.iter().try_fold(tls, |tls, name| tls.peer_name(name))?;
            Ok(Some(Arc::new(tls)))
        }
        #[cfg(not(feature = "tls"))]
        Some(_) => invalid("tls was not compiled in: install the command with the feature `tls`"),
    }
}

/// Names of counts and functions are a peer's text, so they are escaped.
fn write_text(out: &mut impl Write, (member, snapshot): &Member) -> io::Result<()> {
    writeln!(out, "rank {} {}", member.rank(), member.name())?;
    let snapshot = match snapshot {
        Ok(snapshot) => snapshot,
        Err(error) => return writeln!(out, "  no answer: {error}"),
    };
    for (name, count) in &snapshot.counts {
        writeln!(out, "  {:<24} {count}", name.escape_debug().to_string())?;
    }
    for call in snapshot.calls.iter().take(CALLS_SHOWN) {
        let function = call.function.escape_debug();
        writeln!(out, "  waiting {:.1?} for `{function}` on {}", call.age, call.peer)?;
    }
    Ok(())
}

fn as_json((member, snapshot): &Member) -> Value {
    let (rank, name) = (member.rank(), member.name());
    let snapshot = match snapshot {
        Ok(snapshot) => snapshot,
        Err(error) => return json!({"rank": rank, "name": name, "error": error.to_string()}),
    };
    let calls = snapshot.calls.iter().map(|call| {
        json!({"peer": call.peer.name(), "function": call.function, "age_s": call.age.as_secs_f64()})
    });
    let traffic = snapshot.traffic.iter().map(|to| {
        json!({
            "peer": to.peer.name(), "function": to.function, "calls": to.calls, "errors": to.errors,
            "bytes_sent": to.bytes_sent, "bytes_received": to.bytes_received,
            "p50_s": to.p50.as_secs_f64(), "p90_s": to.p90.as_secs_f64(), "p99_s": to.p99.as_secs_f64(),
        })
    });
    json!({
        "rank": rank, "name": name, "counts": snapshot.counts,
        "calls": Vec::from_iter(calls), "traffic": Vec::from_iter(traffic),
    })
}
