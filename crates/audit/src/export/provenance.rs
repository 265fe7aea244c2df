//! Which host and image exported events say that they are from.

use std::collections::HashMap;

use crate::StoredEvent;

/// As the config has them. What it leaves out is found out when a sink starts.
#[derive(Debug, Clone, Default)]
pub struct Provenance {
    pub host: Option<String>,
    pub image: Option<String>,
}

/// The `NAME=value` lines of a file such as `/etc/os-release`.
fn assignments(text: &str) -> HashMap<&str, &str> {
    let pairs = text.lines().filter_map(|line| line.split_once('='));
    pairs
        .map(|(name, value)| (name, value.trim().trim_matches(['"', '\''])))
        .filter(|it| !it.1.is_empty())
        .collect()
}

/// What Podman says, else what the image's builder wrote, else the distribution.
fn image_of(container: &str, release: &str) -> Option<String> {
    let release = assignments(release);
    let named = |name, version| {
        let name = release.get(name)?;
        Some(release.get(version).map_or(name.to_string(), |version| format!("{name}:{version}")))
    };
    let from_podman = assignments(container).get("image").map(|name| name.to_string());
    from_podman.or_else(|| named("IMAGE_ID", "IMAGE_VERSION")).or_else(|| named("ID", "VERSION_ID"))
}

impl Provenance {
    pub(super) fn host(&self) -> String {
        self.host.clone().unwrap_or_else(|| rustix::system::uname().nodename().to_string_lossy().into_owned())
    }

    pub(super) fn image(&self) -> String {
        let read = |file| std::fs::read_to_string(file).unwrap_or_default();
        let found = || image_of(&read("/run/.containerenv"), &read("/etc/os-release"));
        self.image.clone().or_else(found).unwrap_or_else(|| "unknown".to_owned())
    }

    pub(super) fn stamp(&self) -> Trailer {
        let [host, image] = [self.host(), self.image()].map(serde_json::Value::from);
        Trailer(format!(r#","host":{host},"image":{image}}}"#))
    }
}

/// The last members of an exported event's JSON object.
#[derive(Clone)]
pub(super) struct Trailer(String);

impl Trailer {
    pub fn apply(&self, stored: &mut StoredEvent) {
        if stored.json.ends_with('}') {
            stored.json.pop();
            stored.json += &self.0;
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_most_particular_name_of_the_image_is_taken() {
        let (base, built) = ("ID=debian\r\nVERSION_ID=\"12\"\r\n", "IMAGE_ID='agents'\nID=debian\n");
        let found = [("", base), ("", built), ("image=\"box:2\"", built)].map(|(a, b)| super::image_of(a, b));
        assert_eq!(found.map(Option::unwrap_or_default), ["debian:12", "agents", "box:2"]);
    }
}
