//! A call's arguments, whether they came in a path, a query, a JSON body or a gRPC message.

use agentsh_session::Error;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

#[derive(Default)]
pub struct Arguments(pub Map<String, Value>);

impl Arguments {
    /// Null and the empty string are how clients leave a field out.
    fn get(&self, name: &str) -> Option<&Value> {
        self.0.get(name).filter(|value| !value.is_null() && *value != "")
    }

    pub fn text(&self, name: &str) -> Result<Option<&str>, Error> {
        self.get(name).map(|value| value.as_str().ok_or_else(|| mistaken(name, "a string"))).transpose()
    }

    pub fn required(&self, name: &str) -> Result<&str, Error> {
        self.text(name)?.ok_or_else(|| Error::Invalid(format!("`{name}` is missing")))
    }

    pub fn number<T: TryFrom<u64>>(&self, name: &str) -> Result<Option<T>, Error> {
        let read = |value: &Value| value.as_u64().or_else(|| value.as_str()?.parse().ok())?.try_into().ok();
        self.get(name)
            .map(|value| read(value).ok_or_else(|| mistaken(name, "a whole number in range")))
            .transpose()
    }

    pub fn flag(&self, name: &str) -> Result<Option<bool>, Error> {
        let read = |value: &Value| value.as_bool().or_else(|| value.as_str()?.parse().ok());
        self.get(name).map(|value| read(value).ok_or_else(|| mistaken(name, "true or false"))).transpose()
    }

    /// Fields that `T` does not have are ignored.
    pub fn parse<T: DeserializeOwned>(mut self) -> Result<T, Error> {
        self.0.retain(|_, value| !value.is_null());
        serde_json::from_value(self.0.into()).map_err(|cause| Error::Invalid(format!("bad request: {cause}")))
    }
}

fn mistaken(name: &str, expected: &str) -> Error {
    Error::Invalid(format!("`{name}` must be {expected}"))
}
