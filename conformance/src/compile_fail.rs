//! The rows that Rust's types meet.
//!
//! A stable compiler does not check why a `compile_fail` doctest fails. So each has a twin that
//! must compile, and that differs from it in the last line alone.

macro_rules! refusals {
    ($($name:ident, $row:literal, $setting:literal, accepts $good:literal, refuses $bad:literal;)*) => {
        /// The name and the row of each.
        pub(crate) const TESTS: &[(&str, &str)] = &[$((stringify!($name), $row)),*];
        $(
            #[cfg(doctest)]
            #[doc = concat!("```no_run\n", refusals!(@program $setting, $good), "\n```")]
            #[doc = concat!("```compile_fail\n", refusals!(@program $setting, $bad), "\n```")]
            mod $name {}
        )*
    };
    (@program $setting:literal, $last_line:literal) => {
        concat!("use gradwire_core::*;\nfn case(worker: Worker) {\n", $setting, "\n", $last_line, "\n}")
    };
}

refusals! {
    call_14_arguments_must_fit, "CALL-14",
    "const ADD: RemoteFn<(u32, u32), u32> = RemoteFn::new(\"add\");",
    accepts "worker.call(0, ADD, (1, 2)).detach();",
    refuses "worker.call(0, ADD, (1, \"two\")).detach();";

    call_15_a_pending_future_cannot_be_sent, "CALL-15",
    "",
    accepts "RemoteFn::<Vec<u32>, ()>::new(\"take\");",
    refuses "RemoteFn::<RpcFuture<u32>, ()>::new(\"take\");";

    call_16_a_call_is_completed_once, "CALL-16",
    "let (first, second) = (Completion::new(drop), Completion::new(drop));\nfirst.complete(Ok(Message::default()));",
    accepts "second.complete(Ok(Message::default()));",
    refuses "first.complete(Ok(Message::default()));";

    group_4_a_rank_is_required, "GROUP-4",
    "",
    accepts "Group::open(\"127.0.0.1:1\", 0);",
    refuses "Group::open(\"127.0.0.1:1\", None);";

    ref_25_a_reference_keeps_its_type, "REF-25",
    "const READ: RemoteFn<RRef<u32>, ()> = RemoteFn::new(\"read\");",
    accepts "worker.call(0, READ, worker.share(1u32)).detach();",
    refuses "worker.call(0, READ, worker.share(1f32)).detach();";
}
