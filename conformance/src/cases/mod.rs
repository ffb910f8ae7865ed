//! Every case. A module gives its own, each already in its family.

mod agents;
mod blob;
mod bounds;
mod calls;
mod collectives;
mod communicators;
mod deaths;
mod deferred;
mod elastic;
mod faults;
mod flow;
mod foreign;
mod founding;
mod futures;
mod gradients;
mod groups;
mod labels;
mod late_claims;
mod leaving;
mod limits;
#[cfg(feature = "candle")]
mod models;
mod nested;
mod networks;
mod open_groups;
mod panics;
mod passing;
mod probe;
mod reading;
mod references;
mod reinit;
mod replicas;
mod routes;
mod serving;
mod snapshots;
mod stopping;
mod strangers;
mod streams;
mod sync;
mod traces;
mod training;
mod trees;
mod views;

use crate::harness::Case;

pub(crate) fn all() -> Vec<Case> {
    // Those that wait out a silence limit come first, so that others run meanwhile.
    let modules = [
        deaths::cases(),
        elastic::cases(),
        networks::cases(),
        late_claims::cases(),
        replicas::cases(),
        faults::cases(),
        panics::cases(),
        foreign::cases(),
        leaving::cases(),
        flow::cases(),
        bounds::cases(),
        strangers::cases(),
        limits::cases(),
        calls::cases(),
        reading::cases(),
        futures::cases(),
        deferred::cases(),
        labels::cases(),
        nested::cases(),
        groups::cases(),
        routes::cases(),
        open_groups::cases(),
        founding::cases(),
        collectives::cases(),
        communicators::cases(),
        trees::cases(),
        views::cases(),
        stopping::cases(),
        serving::cases(),
        sync::cases(),
        reinit::cases(),
        training::cases(),
        references::cases(),
        passing::cases(),
        streams::cases(),
        snapshots::cases(),
        traces::cases(),
        #[cfg(feature = "candle")]
        models::cases(),
        crate::transport::all(),
        agents::cases(),
        gradients::cases(),
    ];
    modules.into_iter().flatten().collect()
}
