//! The peers on the system's allocator.

fn main() -> anyhow::Result<()> {
    peers::run()
}
