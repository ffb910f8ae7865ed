//! Two workers in one process: a call, a reference, and an orderly end.

use gradwire::{Group, LocalMeeting, RemoteFn, Result};

const GREET: RemoteFn<String, String> = RemoteFn::new("greet");

fn main() -> Result<()> {
    let meeting = LocalMeeting::new();
    let alice = gradwire::worker("alice").join(Group::fixed(meeting.clone(), 0, 2));
    let bob = gradwire::worker("bob")
        .serve(GREET, |call, word| async move { Ok(format!("{word}, {}!", call.caller().name())) })
        .join(Group::fixed(meeting, 1, 2));

    gradwire::block_on(async {
        let workers = gradwire::join_all([alice, bob]).await?;
        let alice = &workers[0];
        println!("{}", alice.call("bob", GREET, "Hello".into()).await?);

        // This result stays with bob until alice fetches it.
        let farewell = alice.remote("bob", GREET, "Goodbye".into())?;
        println!("{}", farewell.fetch().await?);

        gradwire::join_all(workers.iter().map(|worker| worker.shutdown())).await.map(drop)
    })
}
