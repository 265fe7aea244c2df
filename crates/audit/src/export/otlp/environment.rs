//! OpenTelemetry's standard variables. They fill in what the config leaves out.

use std::str::FromStr;
use std::time::Duration;

use percent_encoding::percent_decode_str;

use crate::export::Error;
use crate::export::http::read_roots;
use crate::export::settings::{OtlpSettings, Url, header};

pub const HEADER_VARIABLES: [&str; 2] = ["OTEL_EXPORTER_OTLP_LOGS_HEADERS", "OTEL_EXPORTER_OTLP_HEADERS"];

struct Variable {
    name: String,
    value: String,
}

impl Variable {
    fn get(name: &str) -> Option<Self> {
        let value = std::env::var_os(name)?.to_string_lossy().trim().to_owned();
        (!value.is_empty()).then(|| Self { name: name.to_owned(), value })
    }

    /// The one for logs, else the one for every signal.
    fn option(name: &str) -> Option<Self> {
        Self::get(&format!("OTEL_EXPORTER_OTLP_LOGS_{name}"))
            .or_else(|| Self::get(&format!("OTEL_EXPORTER_OTLP_{name}")))
    }

    fn invalid(&self, cause: impl std::fmt::Display) -> Error {
        Error::Setup(format!("{}: {cause}", self.name))
    }

    fn parse<T: FromStr<Err: std::fmt::Display>>(&self) -> Result<T, Error> {
        self.value.parse().map_err(|cause| self.invalid(cause))
    }

    fn pairs(&self) -> Result<Vec<(String, String)>, Error> {
        let decode = |text: &str| percent_decode_str(text.trim()).decode_utf8_lossy().into_owned();
        let pair = |text: &str| text.split_once('=').map(|(key, value)| (decode(key), decode(value)));
        let pairs = self.value.split(',').filter(|text| !text.trim().is_empty()).map(pair);
        pairs.collect::<Option<_>>().ok_or_else(|| self.invalid("this is not a list of key=value"))
    }
}

pub fn names_endpoint() -> bool {
    Variable::option("ENDPOINT").is_some()
}

type Setter = fn(&mut OtlpSettings, &Variable) -> Result<(), Error>;

fn endpoint(settings: &mut OtlpSettings, variable: &Variable) -> Result<(), Error> {
    if settings.endpoint.url.is_none() {
        let url: Url = variable.parse()?;
        settings.endpoint.url =
            Some(if variable.name.contains("_LOGS_") { url } else { url.with_logs_path() });
    }
    Ok(())
}

fn headers(settings: &mut OtlpSettings, variable: &Variable) -> Result<(), Error> {
    let parsed: Result<Vec<_>, _> =
        variable.pairs()?.iter().map(|(name, value)| header(name, value)).collect();
    for (name, value) in parsed.map_err(|cause| variable.invalid(cause))? {
        settings.endpoint.headers.entry(name).or_insert(value);
    }
    Ok(())
}

fn timeout(settings: &mut OtlpSettings, variable: &Variable) -> Result<(), Error> {
    if settings.endpoint.timeout.is_none() {
        let millis: u32 = variable.parse()?;
        settings.endpoint.timeout = (millis > 0).then(|| Duration::from_millis(millis.into()));
    }
    Ok(())
}

fn certificate(settings: &mut OtlpSettings, variable: &Variable) -> Result<(), Error> {
    if settings.endpoint.ca_file.is_none() {
        read_roots(variable.value.as_ref()).map_err(|cause| variable.invalid(cause))?;
        settings.endpoint.ca_file = Some(variable.value.clone().into());
    }
    Ok(())
}

fn protocol(settings: &mut OtlpSettings, variable: &Variable) -> Result<(), Error> {
    if settings.encoding.is_none() {
        settings.encoding = Some(variable.parse()?);
    }
    Ok(())
}

fn resource(settings: &mut OtlpSettings, variable: &Variable) -> Result<(), Error> {
    let service = || vec![("service.name".to_owned(), variable.value.clone())];
    for (key, value) in if variable.name == "OTEL_SERVICE_NAME" { service() } else { variable.pairs()? } {
        settings.resource.entry(key).or_insert(value);
    }
    Ok(())
}

/// Returns what is wrong with the variables that it has passed over. Other programs share them, so
/// none is a reason to stop.
pub fn apply(settings: &mut OtlpSettings) -> Vec<Error> {
    let steps: [(_, Setter); 8] = [
        (Variable::option("ENDPOINT"), endpoint),
        (Variable::option("HEADERS"), headers),
        (Variable::option("TIMEOUT"), timeout),
        (Variable::option("CERTIFICATE"), certificate),
        (Variable::option("CLIENT_CERTIFICATE"), |_, it| {
            Err(it.invalid("this build cannot present a client certificate"))
        }),
        (Variable::option("PROTOCOL"), protocol),
        (Variable::get("OTEL_SERVICE_NAME"), resource),
        (Variable::get("OTEL_RESOURCE_ATTRIBUTES"), resource),
    ];
    steps.into_iter().filter_map(|(variable, step)| step(settings, &variable?).err()).collect()
}
