//! Passwords and keys as config files and command lines have them.

use agentsh_dlp::{Scope, Stream, is_archive};
use base64::Engine;
use base64::engine::general_purpose::{STANDARD, STANDARD_NO_PAD};
use fastrand::Rng;

use crate::fakes::{self, HEX, base62, text};
use crate::{configured, shown, standard};

/// Exactly the value is masked, once, however the text is cut.
#[track_caller]
fn assert_masked(around: &str, value: &str) {
    let (redactor, line) = (standard(), around.replace('§', value) + "\n");
    let masked = redactor.redact_str(&line);
    let (before, after) = around.split_once('§').expect("the text has a place for the value");
    let marker = masked.strip_prefix(before).and_then(|rest| rest.strip_suffix(&format!("{after}\n")));
    let kind = marker.and_then(|it| it.strip_prefix("[REDACTED:")?.strip_suffix(']'));
    assert!(kind.is_some_and(|kind| !kind.contains(']')), "{line} became {masked}");
    assert_eq!(redactor.redact_str(&masked), masked);
    let (mut stream, mut output) = (Stream::new(standard()), Vec::new());
    line.as_bytes().chunks(1).for_each(|byte| stream.push(byte, &mut output));
    stream.finish(&mut output);
    assert_eq!(String::from_utf8_lossy(&output), masked);
}

#[test]
fn a_password_is_masked_however_it_is_spelt() {
    let spellings = [
        "curl -u deploy:§ https://example.test",
        "curl -sS -X POST \\\n  --user 'deploy:§' example.test",
        "curl -sSu deploy:§",
        "mysql -h db -uroot -p§ shop",
        "mysqldump -p'§' shop",
        "sshpass -p § ssh host",
        "docker login -u me -p § example.test",
        "docker login -p § example.test",
        "redis-cli -h cache -a § ping",
        "sqlcmd -S db -U sa -P §",
        "unzip -P § a.zip",
        "ldapsearch -x -w § -b dc=test",
        "smbclient //host/share -U me%§",
        "openssl pkcs12 -passin pass:§ -in a.p12",
        "keytool -list -storepass §",
        "tool --password § run",
        "tool --password=§ run",
        "PGPASSWORD=§ psql",
        "machine example.test login me password §",
        "machine example.test\r\n  login me\r\n  password §\r",
        "default login me password § account x",
        "db.example.test:5432:shop:app:§",
        "  password: §",
        "spring.datasource.password=§",
        "\"password\": \"§\",",
        r#"{\"password\":\"§\"}"#,
        "'PASSWORD': '§',",
        "'password' => '§',",
        "<password>§</password>",
        "<add key=\"DbPassword\" value=\"§\" />",
        "Server=db;User Id=sa;Password=§;Encrypt=true",
        "Driver=x;Uid=sa;Pwd=§;",
        "define( 'DB_PASSWORD', '§' );",
        "- name: DB_PASSWORD\n  value: \"§\"",
        "ENV DB_PASSWORD §",
        "requirepass §",
        "storePassword \"§\"",
        "smtp.login('me', '§')",
        "requests.get(url, auth=(\"me\", \"§\"))",
        "DB_DSN=app:§@tcp(db:3306)/app",
        "sql.Open(\"mysql\", \"app:§@/app\")",
        "htpasswd -bc users me §",
        "htpasswd -nbB me §",
        "aws configure set aws_secret_access_key §",
        "npm config set //mirror.example.test/:_authToken §",
        "git config --global github.token §",
        "CREATE USER app IDENTIFIED BY '§';",
        "ALTER ROLE app WITH PASSWORD '§';",
        "psk=\"§\"",
        "\x1b[01;31m\x1b[Kpassword\x1b[m\x1b[K = §",
    ];
    let rng = &mut Rng::with_seed(1);
    for around in spellings {
        for value in ["Summer2024!", "c0rrect-h0rse", &format!("{}7", base62(rng, 15))] {
            assert_masked(around, value);
        }
    }
    for around in ["curl -u me:§ x", "machine x login me password §", "DB_PASSWORD=§", "mysql -p§"] {
        assert_masked(around, "sunshine");
    }
}

#[test]
fn keys_of_frameworks_and_vendors_are_masked() {
    let rng = &mut Rng::with_seed(2);
    let django = text(rng, "abcdefghijklmnopqrstuvwxyz0123456789!@#$%^&*(-_=+)", 50);
    let pem = fakes::private_key(rng, "RSA PRIVATE KEY", 4);
    let uuid = "0f8fad5b-d9cb-469f-a165-70867728950e";
    let cases = [
        ("SECRET_KEY = '§'", format!("django-insecure-{django}")),
        ("SECRET_KEY = \"§\"", django.clone()),
        ("ENV API_SECRET §", base62(rng, 32)),
        ("set -x API_TOKEN §", base62(rng, 32)),
        ("$env:API_TOKEN = \"§\"", base62(rng, 32)),
        ("#define API_KEY \"§\"", base62(rng, 32)),
        ("SECRET_KEY=§", format!("a{django}")),
        ("SECRET_KEY = os.environ.get('SECRET_KEY', '§')", django.clone()),
        ("define('AUTH_SALT',   '§');", format!("{} |<{django}", base62(rng, 9))),
        ("    client-key-data: §", STANDARD.encode(base62(rng, 100))),
        ("  tls.key: §", STANDARD.encode(&pem)),
        ("PrivateKey = §", STANDARD.encode(base62(rng, 32))),
        ("§", format!("MIIEvQIBADANBgkqhkiG9w0BAQEFAASC{}\n{}", base62(rng, 32), base62(rng, 64))),
        ("key.pem:1:§", pem.replace('\n', "\nkey.pem:2:")),
        ("id abc§", format!("8Q~{}.~{}", base62(rng, 16), base62(rng, 16))),
        ("§", format!("bedrock-api-key-{}", STANDARD.encode(base62(rng, 90)))),
        (
            "§",
            format!(
                "{}.{}.{}",
                STANDARD_NO_PAD.encode("1098765432109876543"),
                base62(rng, 6),
                base62(rng, 38)
            ),
        ),
        (
            "§",
            format!(
                "{}.{}.{}",
                STANDARD_NO_PAD.encode("798765432109876543"),
                base62(rng, 6),
                base62(rng, 27)
            ),
        ),
        (
            "https://a.webhook.office.com/webhookb2/x@y/IncomingWebhook/§",
            format!("{}/{uuid}", text(rng, HEX, 32)),
        ),
        ("Cookie: theme=dark; sessionid=§; a=b", base62(rng, 32)),
        ("root:$6$§:19000:0", format!("{}${}", base62(rng, 16), base62(rng, 86))),
    ];
    for (around, value) in cases {
        assert_masked(around, &value);
    }
}

#[test]
fn code_and_commands_that_only_speak_of_passwords_are_left_alone() {
    let ordinary = "def read(name, pwd=None, password=password1):
        password = form.password1; password = user?.password; password = new_password2; self.password = @password
        password: String!, password: Option<String>, password: SecretStr, password = args[0], password = b64decode(x)
        pub const ERROR_WRONG_PASSWORD: WIN32_ERROR = 1323; #define GL_DEPTH_PASS 0x0B96
        \"password\": \"Enter your password\", \"password\": \"${DB_PASSWORD}\", password: {{ vault_password }}
        DB_PASSWORD=$SECRET DB_PASSWORD=os.environ[\"A\"] POSTGRES_PASSWORD_FILE=/run/secrets/db1 ?password=secret&next=1
        curl -u \"$LOGIN\" -u me:$TOKEN -u user:password; docker run -u 1000:1000 -p 8080:80; date -u +%H:%M
        mysql -p shop --port=3306; mkdir -p build2; the password should be changed, and the machine login too
        smtp.login('me', password); ENV API_TOKEN $API_TOKEN; htpasswd -c users admin1; npm config set token $NPM_TOKEN
        dsn = \"postgres:5432\"; git config user.signingkey 3AA5C34371567BD2; #define HASH_KEY HASH_DEFAULT_KEY_LENGTH
        localhost:5432:5432 <password>${env.PASSWORD}</password> SECRET_KEY = 'change-me-before-you-deploy'\n";
    assert_eq!(shown(&mut Stream::new(standard()), ordinary), ordinary);
}

#[test]
fn inspecting_finds_each_secret_once_and_changes_nothing() {
    let rng = &mut Rng::with_seed(3);
    let (token, jwt) = (fakes::github_token(rng), fakes::jwt(rng));
    let text = format!("a {token} {} {jwt} {token}", "filler ".repeat(20));
    let redactor = configured(r"custom_patterns: [{name: own, regex: 'eyJ[\w.-]+'}]", Scope::Outbound);
    for size in 1..50 {
        let (mut stream, mut output, mut found) = (Stream::new(redactor.clone()), Vec::new(), Vec::new());
        for piece in text.as_bytes().chunks(size).map(Some).chain([None]) {
            stream.inspect(piece, &mut output, |finding, value| {
                let hosts = ["api.github.com", "notgithub.com"].map(|host| finding.is_vendor(host));
                found.push((value.len(), finding.is_generic, hosts));
            });
        }
        let (token, jwt) = ((token.len(), false, [true, false]), (jwt.len(), true, [false; 2]));
        assert_eq!((output.as_slice(), found), (text.as_bytes(), vec![token, jwt, jwt, token]));
    }
}

#[test]
fn each_vendor_has_a_detector() {
    let kinds = agentsh_dlp::kinds();
    for (listed, domains) in agentsh_dlp::vendors() {
        assert!(listed.split(',').all(|kind| kinds.contains(&kind)) && domains.count() > 0, "{listed}");
    }
}

#[test]
fn text_is_no_archive() {
    let hash = "3f786850e387550fdab836ed7e6dc881de23001b";
    for text in ["", "PACKAGE=1\n", "0707", &format!("{hash}{hash}\n"), &format!("{:257}ustar", "")] {
        assert!(!is_archive(text.as_bytes()), "{text}");
    }
    assert!(is_archive(format!("0100{hash} HEAD\0multi_ack\n").as_bytes()));
}
