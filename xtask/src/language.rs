//! The halves of the project, for commands that can do either alone.

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub(crate) enum Language {
    Rust,
    Python,
}

impl Language {
    /// Whether this half is to be done, if the user has asked for `only` one or for none.
    pub(crate) fn is_in(self, only: Option<Self>) -> bool {
        only.is_none_or(|only| only == self)
    }
}
