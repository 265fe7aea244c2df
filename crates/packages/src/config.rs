//! The `package_checks` section of the daemon's config.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

use agentsh_policy::packages::{Action, NamePatterns};
use agentsh_policy::yaml::{Flag, Ignored, Span, Spanned, Word};
use agentsh_policy::{ValueError, keywords};

const PROVIDERS: [&str; 3] = ["local", "osv", "depsdev"];
const OSV_URL: &str = "https://api.osv.dev";
const EXPORT_URL: &str = "https://storage.googleapis.com/osv-vulnerabilities";
const DEPSDEV_URL: &str = "https://api.deps.dev";

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum CheckScope {
    #[default]
    All,
    /// What the command names, and what it adds to the lock file.
    NewOnly,
    None,
}

keywords!(
    CheckScope,
    "scope",
    [
        ("all", Self::All),
        ("all_installs", Self::All),
        ("new-only", Self::NewOnly),
        ("new_only", Self::NewOnly),
        ("new_packages_only", Self::NewOnly),
        ("none", Self::None),
    ]
);

#[derive(Debug, Clone)]
struct BaseUrl(String);

agentsh_policy::scalars!(BaseUrl);

impl FromStr for BaseUrl {
    type Err = ValueError;

    fn from_str(text: &str) -> Result<Self, ValueError> {
        let uri = text.parse::<ureq::http::Uri>().ok();
        let usable =
            uri.filter(|it| matches!(it.scheme_str(), Some("http" | "https")) && it.query().is_none());
        usable
            .map(|_| Self(text.trim_end_matches('/').to_owned()))
            .ok_or("it is not an http or https URL".into())
    }
}

agentsh_policy::sections! {
    #[derive(Debug, Clone)]
    pub struct ChecksConfig {
        enabled: Option<Word<Flag>>,
        scope: Word<CheckScope>,
        on_failure: Option<Word<Action>>,
        on_unresolved: Option<Word<Action>>,
        /// Names that the services may be told when they come from a client's main registry, whichever that is.
        pub(crate) public: NamePatterns,
        /// Names that no service is told.
        pub(crate) private: NamePatterns,
        cache_ttl: Option<Word<Span>>,
        resolve_timeout: Option<Word<Span>>,
        providers: BTreeMap<String, Spanned<Option<Provider>>>,
    }

    #[derive(Debug, Clone)]
    struct Provider {
        enabled: Option<Word<Flag>>,
        timeout: Option<Word<Span>>,
        on_failure: Option<Word<Action>>,
        options: ProviderOptions,
        priority: Option<Ignored>,
        api_key_env: Option<Ignored>,
        r#type: Option<String>,
        command: Option<Ignored>,
    }

    #[derive(Debug, Clone)]
    #[schemars(extend("patternProperties" = { "^base_url$": {} }))]
    struct ProviderOptions {
        #[serde(alias = "base_url")]
        url: Option<Word<BaseUrl>>,
        folder: Option<PathBuf>,
        export_url: Option<Word<BaseUrl>>,
        export_timeout: Option<Word<Span>>,
    }
}

/// How to reach one service.
pub(crate) struct Remote {
    pub url: String,
    pub timeout: Duration,
}

impl Provider {
    fn is_on(&self) -> bool {
        self.enabled.is_none_or(|flag| flag.0.0)
    }

    /// The TypeScript SDK turns a list of names into a mapping from their places in it.
    fn is_nameless(&self, key: &str) -> bool {
        key.parse::<u8>().is_ok() && self.command.is_none()
    }
}

impl ChecksConfig {
    /// Makes paths mean the same from any folder. Returns the line, name and reason of each key that has
    /// no effect, or the line and cause of a fault.
    #[expect(clippy::type_complexity)]
    pub fn settle(&mut self, folder: &Path) -> Result<Vec<(u64, String, &'static str)>, (u64, String)> {
        let mut inert = Vec::new();
        let is_off = self.scope() == CheckScope::None;
        for (name, written) in &mut self.providers {
            let (line, provider) = (written.line, written.value.get_or_insert_default());
            let key = format!("package_checks.providers.{name}");
            if provider.is_nameless(name) {
                continue;
            }
            if !PROVIDERS.contains(&name.as_str())
                || provider.command.is_some()
                || provider.r#type.as_deref() == Some("exec")
            {
                if provider.is_on() && !is_off {
                    return Err((
                        line,
                        format!(
                            "`{key}` asks for a provider other than local, osv or depsdev, which this build lacks"
                        ),
                    ));
                }
                inert.push((line, key, "it is off, and this build lacks it"));
                continue;
            }
            let ProviderOptions { url, folder: records, export_url, export_timeout } = &mut provider.options;
            let is_for_osv = records.is_some() || export_url.is_some() || export_timeout.is_some();
            if (is_for_osv && name != "osv") || (url.is_some() && name == "local") {
                return Err((
                    line,
                    format!("`{key}` takes no such option: `url` is for a service, and the others for osv"),
                ));
            }
            *records = records.take().map(|records| folder.join(records));
            inert.extend(
                provider.priority.map(|_| (line, format!("{key}.priority"), "every provider is asked")),
            );
            inert.extend(
                provider
                    .api_key_env
                    .map(|_| (line, format!("{key}.api_key_env"), "the service takes no key")),
            );
        }
        Ok(inert)
    }

    pub fn scope(&self) -> CheckScope {
        if self.enabled.is_some_and(|flag| !flag.0.0) { CheckScope::None } else { self.scope.0 }
    }

    /// How many providers are asked for without a name.
    fn nameless_providers(&self) -> usize {
        let written = self.providers.iter().filter_map(|(key, it)| Some((key, it.value.as_ref()?)));
        written
            .filter(|(key, it)| it.is_nameless(key) && it.is_on() && self.scope() != CheckScope::None)
            .count()
    }

    /// A list of one cannot have named both services, and may have named neither.
    pub(crate) fn forbids_telling(&self) -> bool {
        self.nameless_providers() == 1
    }

    /// What is done in place of a list of providers whose names were lost on the way here.
    pub fn lost_list(&self) -> Option<String> {
        let done = match self.nameless_providers() {
            0 => return None,
            _ if self.forbids_telling() => "no service is told a package's name, and OSV's export is used",
            _ => "local, osv and depsdev are asked, and no other",
        };
        Some(format!(
            "the SDK drops the names in a list of package providers, so {done}. \
             Write a mapping, such as `providers: {{depsdev: false}}`"
        ))
    }

    /// Installs are to be checked even under a policy with no package rules.
    pub fn is_demanded(&self) -> bool {
        self.enabled.is_some() && self.scope() != CheckScope::None
    }

    pub fn resolve_timeout(&self) -> Duration {
        self.resolve_timeout.map_or(Duration::from_secs(600), |span| span.0.0)
    }

    pub(crate) fn cache_ttl(&self) -> Duration {
        self.cache_ttl.map_or(Duration::from_secs(3600), |span| span.0.0)
    }

    fn provider(&self, name: &str) -> Option<&Provider> {
        self.providers.get(name)?.value.as_ref()
    }

    pub(crate) fn is_on(&self, name: &str) -> bool {
        self.provider(name).is_none_or(Provider::is_on)
    }

    pub(crate) fn on_failure(&self, provider: &str) -> Action {
        let own = self.provider(provider).and_then(|it| it.on_failure);
        own.or(self.on_failure).map_or(Action::Warn, |action| action.0)
    }

    pub(crate) fn on_unresolved(&self) -> Action {
        self.on_unresolved.map_or(Action::Block, |action| action.0)
    }

    /// As [`Self::remote`], for OSV's export.
    pub(crate) fn export(&self, has_records: bool) -> Option<Remote> {
        let options = self.provider("osv").map(|it| &it.options);
        let usual = Some(EXPORT_URL).filter(|_| !has_records);
        let url = options.and_then(|it| Some(it.export_url.as_ref()?.0.0.as_str())).or(usual)?;
        let timeout =
            options.and_then(|it| it.export_timeout).map_or(Duration::from_secs(300), |span| span.0.0);
        self.is_on("osv").then(|| Remote { url: url.to_owned(), timeout })
    }

    pub(crate) fn folder(&self) -> Option<&Path> {
        self.provider("osv")?.options.folder.as_deref()
    }

    /// A host that `has_records` of its own asks only a service whose URL is written down.
    pub(crate) fn remote(&self, name: &str, has_records: bool) -> Option<Remote> {
        let provider = self.provider(name);
        let usual = Some(if name == "osv" { OSV_URL } else { DEPSDEV_URL }).filter(|_| !has_records);
        let url = provider.and_then(|it| Some(it.options.url.as_ref()?.0.0.as_str())).or(usual)?;
        let timeout = provider.and_then(|it| it.timeout).map_or(Duration::from_secs(15), |span| span.0.0);
        self.is_on(name).then(|| Remote { url: url.to_owned(), timeout })
    }
}
