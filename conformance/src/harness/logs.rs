//! Keeps what a case's process logs, and notices its panics.

use std::io::{self, Write};
use std::panic;
use std::sync::Arc;

use gradwire_core::trace::Recorder;
use parking_lot::Mutex;
use tracing::Level;
use tracing_subscriber::prelude::*;

use super::Counter;

#[derive(Clone, Default)]
pub(super) struct Logs {
    text: Arc<Mutex<Vec<u8>>>,
    /// Those that no case asked for. A runtime would swallow one in a task of the library's own.
    pub(super) panics: Counter,
    pub(super) recorder: Option<Recorder>,
}

impl Logs {
    /// Takes over this process's subscriber and panic hook.
    pub(super) fn install(level: Level, traced: bool) -> Self {
        let logs = Self { recorder: traced.then(Recorder::new), ..Self::default() };
        let writer = logs.clone();
        let subscriber = tracing_subscriber::fmt().with_ansi(false).with_max_level(level);
        // A subscriber of the test's own stands, and the cases that read the log then fail.
        let _ = subscriber
            .with_writer(move || writer.clone())
            .finish()
            .with(logs.recorder.clone())
            .try_init();
        let (panics, print) = (logs.panics.clone(), panic::take_hook());
        panic::set_hook(Box::new(move |info| {
            if !info.payload_as_str().is_some_and(|text| text.contains("on purpose")) {
                panics.add();
                print(info);
            }
        }));
        logs
    }

    pub(super) fn text(&self) -> String {
        String::from_utf8_lossy(&self.text.lock()).into_owned()
    }
}

impl Write for Logs {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.text.lock().extend_from_slice(bytes);
        io::stderr().write_all(bytes).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
