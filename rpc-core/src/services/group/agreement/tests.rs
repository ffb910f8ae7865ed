//! The agreement, with its messages passed by hand.
