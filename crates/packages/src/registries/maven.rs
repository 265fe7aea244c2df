//! Maven's repositories, from its settings and its super-POM.
//!
//! Maven prints these only through a plugin, which it would have to download first.

use std::path::Path;
use std::{fs, io};

use quick_xml::events::Event;

use super::machine::Machine;

const SUPER_POM: &[u8] = b"org/apache/maven/model/pom-4.0.0.xml";

pub fn ask(machine: &Machine, mvn: &Path, urls: &mut Vec<String>) -> io::Result<()> {
    let version = machine.run(mvn, &["--batch-mode", "--version"])?;
    let home = version.lines().find_map(|line| line.split_once("Maven home: ")).map(|(_, home)| home.trim());
    let home = Path::new(home.ok_or_else(|| io::Error::other("mvn does not say where it is installed"))?);

    let own = machine.folder("HOME").map(|home| home.join(".m2/settings.xml"));
    let files = own.into_iter().chain([home.join("conf/settings.xml")]);
    let settings: Vec<_> = files.filter_map(|file| fs::read(file).ok()).collect();
    let all = |name| settings.iter().flat_map(move |xml| elements(xml, name));
    urls.extend(all("url"));

    let mirrored = all("mirrorOf").collect::<Vec<_>>().join(",");
    let replaced = mirrored.split(',').any(|name| matches!(name.trim(), "*" | "external:*" | "central"));
    if !replaced || mirrored.contains("!central") {
        let is_model_builder =
            |entry: &fs::DirEntry| entry.file_name().to_string_lossy().starts_with("maven-model-builder");
        let jar = fs::read_dir(home.join("lib"))?.flatten().find(is_model_builder);
        if let Some(jar) = jar {
            let take = |pom: &[u8]| {
                urls.extend(elements(pom, "url"));
                Ok(())
            };
            crate::archive::read_each(fs::File::open(jar.path())?, |name| name == SUPER_POM, take)?;
        }
    }
    Ok(())
}

/// The text of each element of that name, as far as the document is well formed.
fn elements(xml: &[u8], name: &str) -> Vec<String> {
    let xml = String::from_utf8_lossy(xml);
    let (mut reader, mut found) = (quick_xml::Reader::from_str(&xml), Vec::new());
    loop {
        match reader.read_event() {
            Ok(Event::Start(tag)) if tag.local_name().as_ref() == name => {
                found.extend(reader.read_text(tag.name()).map(|text| text.trim().to_owned()));
            }
            Ok(Event::Eof) | Err(_) => return found,
            Ok(_) => {}
        }
    }
}
