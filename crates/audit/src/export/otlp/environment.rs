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

/// Returns what is wrong with the variables that it has passed over. Other programs share them, so
/// none is a reason to stop.
pub fn apply(OtlpSettings { endpoint, encoding, resource, .. }: &mut OtlpSettings) -> Vec<Error> {
    let mut faults = Vec::new();
    let mut take = |variable: Option<Variable>, set: &mut dyn FnMut(&Variable) -> Result<(), Error>| {
        faults.extend(variable.and_then(|it| set(&it).err()))
    };
    take(Variable::option("ENDPOINT").filter(|_| endpoint.url.is_none()), &mut |it| {
        let url: Url = it.parse()?;
        endpoint.url = Some(if it.name.contains("_LOGS_") { url } else { url.with_logs_path() });
        Ok(())
    });
    take(Variable::option("HEADERS"), &mut |it| {
        let parsed: Result<Vec<_>, _> = it.pairs()?.iter().map(|(name, value)| header(name, value)).collect();
        for (name, value) in parsed.map_err(|cause| it.invalid(cause))? {
            endpoint.headers.entry(name).or_insert(value);
        }
        Ok(())
    });
    take(Variable::option("TIMEOUT").filter(|_| endpoint.timeout.is_none()), &mut |it| {
        it.parse().map(|ms: u32| endpoint.timeout = (ms > 0).then(|| Duration::from_millis(ms.into())))
    });
    take(Variable::option("CERTIFICATE").filter(|_| endpoint.ca_file.is_none()), &mut |it| {
        let read = read_roots(it.value.as_ref()).map_err(|cause| it.invalid(cause));
        read.map(|_| endpoint.ca_file = Some(it.value.clone().into()))
    });
    take(Variable::option("CLIENT_CERTIFICATE"), &mut |it| {
        Err(it.invalid("this build cannot present a client certificate"))
    });
    take(Variable::option("PROTOCOL").filter(|_| encoding.is_none()), &mut |it| {
        it.parse().map(|protocol| *encoding = Some(protocol))
    });
    if let Some(service) = Variable::get("OTEL_SERVICE_NAME") {
        resource.entry("service.name".to_owned()).or_insert(service.value);
    }
    take(Variable::get("OTEL_RESOURCE_ATTRIBUTES"), &mut |it| {
        it.pairs()
            .map(|pairs| pairs.into_iter().for_each(|(key, value)| _ = resource.entry(key).or_insert(value)))
    });
    faults
}
