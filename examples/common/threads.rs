//! The sizes of this process's pools of threads.

use std::env;

/// Has each pool of this process use so many `threads`, unless the user has chosen. The ranks may share cores.
#[allow(unsafe_code)]
pub(crate) fn use_threads(pools: &[&str], threads: usize) {
    for pool in pools {
        if env::var_os(pool).is_none() {
            // SAFETY: `main` calls this before it starts a thread, so none can be reading the environment.
            unsafe { env::set_var(pool, threads.to_string()) };
        }
    }
}
