//! Fetches a model from the Hugging Face hub, into the cache that Python's client uses too.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, process};

use hf_hub::api::sync::{ApiBuilder, ApiError, ApiRepo};
use hf_hub::{Cache, Repo};
use serde::Deserialize;

use crate::Result;
use crate::folder::{COMPANIONS, CONFIG, about, read_json};

/// A mirror may fetch all of a file before it sends any of it.
const SILENCE_LIMIT: Duration = Duration::from_secs(300);

/// Fetches what the cache lacks, and gives the folder there.
pub(crate) fn download(name: &str) -> Result<PathBuf> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    let model = Model::new(name)?;
    let unknown = |cause| format!("it is no folder, and the hub does not give it: {cause}");
    model.get(CONFIG).map_err(unknown)?;
    if let Err(cause) = model.get("model.safetensors") {
        let index = model.get("model.safetensors.index.json").map_err(|_| {
            let advice = "which transformers' `save_pretrained` makes";
            format!("the hub gives no weights in safetensors, {advice}: {cause}")
        })?;
        for shard in BTreeSet::from_iter(read_json::<Index>(&index)?.weight_map.into_values()) {
            model.get(file_name(&shard)?)?;
        }
    }
    // One that is needed and does not come is reported when it is read.
    COMPANIONS.into_iter().for_each(|name| drop(model.get(name)));
    // Asked again, since fetching the others may have moved the cache on to a later commit.
    Ok(model.get(CONFIG)?.with_file_name(""))
}

struct Model {
    client: ApiRepo,
    repo: Repo,
    token: Option<String>,
}

impl Model {
    fn new(name: &str) -> Result<Self> {
        let token = env::var("HF_TOKEN").ok().or_else(|| Cache::from_env().token());
        let client = ApiBuilder::from_env().with_progress(io::stderr().is_terminal());
        let (client, repo) = (client.with_token(token.clone()).build()?, Repo::model(name.into()));
        Ok(Self { client: client.repo(repo.clone()), repo, token })
    }

    fn get(&self, file: &str) -> Result<PathBuf> {
        match self.client.get(file) {
            Err(ApiError::MissingHeader(_)) => self.get_from_mirror(file),
            outcome => Ok(outcome?),
        }
    }

    /// The client asks for a file's commit with a ranged GET, and some mirrors tell it only to HEAD.
    fn get_from_mirror(&self, file: &str) -> Result<PathBuf> {
        let agent = ureq::builder().try_proxy_from_env(true).timeout_read(SILENCE_LIMIT).build();
        let request = |method| {
            let request = agent.request(method, &self.client.url(file));
            let authorize =
                |it: ureq::Request, token| it.set("Authorization", &format!("Bearer {token}"));
            self.token.iter().fold(request, authorize)
        };
        let (head, cache) = (request("HEAD").call()?, Cache::from_env());
        let commit = file_name(head.header("x-repo-commit").ok_or("the hub names no commit")?)?;
        let folder = cache.path().join(self.repo.folder_name()).join("snapshots").join(commit);
        let (path, draft) = (folder.join(file), folder.join(format!("{}.partial", process::id())));
        let mut body = request("GET").call()?.into_reader();
        let mut store = || {
            fs::create_dir_all(&folder)?;
            io::copy(&mut body, &mut File::create(&draft)?)?;
            fs::rename(&draft, &path)?;
            cache.repo(self.repo.clone()).create_ref(commit)
        };
        store().map_err(|cause| about(&path, cause))?;
        Ok(path)
    }
}

/// What a server says must not lead out of the cache.
fn file_name(name: &str) -> Result<&str> {
    let is_plain = Path::new(name).file_name().is_some_and(|last| last == name);
    if is_plain { Ok(name) } else { Err(format!("{name:?} is no file name").into()) }
}
