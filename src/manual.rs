//! Has `cargo test` compile and run the code in the README and in `docs/`.

macro_rules! pages {
    ($($page:ident = $path:literal,)*) => {
        $(
            #[cfg(all(doctest, feature = "candle", feature = "tcp", feature = "tokio"))]
            #[doc = include_str!(concat!("../", $path))]
            mod $page {}
        )*

        // The page on backends uses the suite, so `conformance/matrix` compiles its code.
        #[cfg(test)]
        const PAGES: &[&str] = &["docs/backends.md", $($path),*];
    };
}

pages! {
    readme = "README.md",
    changelog = "CHANGELOG.md",
    contributing = "CONTRIBUTING.md",
    architecture = "docs/architecture.md",
    autograd = "docs/autograd.md",
    checkpoints = "docs/checkpoints.md",
    collectives = "docs/collectives.md",
    embedding = "docs/embedding.md",
    failures = "docs/failures.md",
    fine_tuning = "docs/fine-tuning.md",
    from_pytorch = "docs/from-pytorch.md",
    groups = "docs/groups.md",
    launching = "docs/launching.md",
    layers = "docs/layers.md",
    networks = "docs/networks.md",
    observing = "docs/observing.md",
    performance = "docs/performance.md",
    pipelines = "docs/pipelines.md",
    python = "docs/python.md",
    replicas = "docs/replicas.md",
    streams = "docs/streams.md",
    training = "docs/training.md",
    troubleshooting = "docs/troubleshooting.md",
    tutorial = "docs/tutorial.md",
    wire_format = "docs/wire-format.md",
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::path::Path;

    use super::PAGES;

    fn root() -> &'static Path {
        Path::new(env!("CARGO_MANIFEST_DIR"))
    }

    #[test]
    fn every_page_is_listed() {
        let docs = fs::read_dir(root().join("docs")).unwrap().map(|entry| entry.unwrap().path());
        let pages = docs.chain([root().join("README.md")]);
        for page in pages.filter(|path| path.is_file() && path.extension() == Some("md".as_ref())) {
            let is_listed = PAGES.iter().any(|listed| root().join(listed) == page);
            assert!(is_listed, "add {} to the pages in {}", page.display(), file!());
        }
    }

    #[test]
    fn every_link_to_a_file_leads_to_one() {
        for page in PAGES.iter().map(|page| root().join(page)) {
            let text = fs::read_to_string(&page).unwrap();
            let prose = String::from_iter(text.split("```").step_by(2));
            let targets =
                prose.split("](").skip(1).filter_map(|rest| rest.split([')', '#']).next());
            for target in targets.filter(|target| !target.is_empty() && !target.contains("://")) {
                assert!(
                    page.with_file_name(target).exists(),
                    "{} links to {target}",
                    page.display()
                );
            }
        }
    }
}
