//! Mail over SMTP.

use anyhow::{Context, Result, anyhow};
use lettre::message::Mailbox;
use lettre::message::header::{ContentType, HeaderName, HeaderValue};
use lettre::transport::smtp::client::{Certificate, Tls, TlsParameters};
use lettre::transport::smtp::extension::ClientId;
use lettre::{AsyncSmtpTransport, AsyncTransport, Tokio1Executor};

use super::text::{Text, line};
use crate::job::outbox::Undelivered;
use crate::settings::{Smtp, SmtpTls};
use crate::store::Message;

const MAX_LINES: usize = 50;

fn compose(smtp: &Smtp, to: Mailbox, message: &Message, text: &Text) -> Result<lettre::Message> {
    let link = text.link.as_ref().map(|link| format!("{link}\n\n")).unwrap_or_default();
    let mail = lettre::Message::builder()
        // The same for each attempt, so that mail programs can drop a second copy.
        .message_id(Some(format!("<{}@{}>", message.id, smtp.from.0.email.domain())))
        .from(smtp.from.0.clone())
        .to(to)
        .subject(format!("[Benchyard] {}", line(&text.title)))
        .raw_header(HeaderValue::new(HeaderName::new_from_ascii_str("Auto-Submitted"), "auto-generated".into()))
        .raw_header(HeaderValue::new(HeaderName::new_from_ascii_str("MIME-Version"), "1.0".into()))
        .header(ContentType::TEXT_PLAIN);
    Ok(mail.body(format!("{link}{}\n", text.body(MAX_LINES)))?)
}

fn transport(smtp: &Smtp) -> Result<AsyncSmtpTransport<Tokio1Executor>> {
    let trust = || {
        let mut trust = TlsParameters::builder(smtp.host.clone());
        if let Some(ca) = &smtp.ca {
            let read = || anyhow::Ok(Certificate::from_pem(&std::fs::read(ca)?)?);
            trust = trust
                .add_root_certificate(read().with_context(|| format!("cannot use {} as `smtp.ca`", ca.display()))?);
        }
        anyhow::Ok(trust.build()?)
    };
    let tls = match smtp.tls() {
        SmtpTls::Starttls => Tls::Required(trust()?),
        SmtpTls::Implicit => Tls::Wrapper(trust()?),
        SmtpTls::None => Tls::None,
    };
    // "Dangerous" only until it is given `tls`.
    let mut transport = AsyncSmtpTransport::<Tokio1Executor>::builder_dangerous(&smtp.host)
        .tls(tls)
        .port(smtp.port())
        .hello_name(ClientId::Domain(smtp.from.0.email.domain().into()));
    if let Some((username, password)) = smtp.username.as_ref().zip(smtp.password.as_ref()) {
        transport = transport.credentials((username, password.reveal().context("cannot get `smtp.password`")?).into());
    }
    Ok(transport.build())
}

pub async fn send(smtp: &Smtp, to: &str, message: &Message, text: &Text) -> Result<(), Undelivered> {
    let mail = to.parse().map_err(Into::into).and_then(|to| compose(smtp, to, message, text));
    let mail = mail.with_context(|| format!("cannot write a mail to {to}")).map_err(Undelivered::ForGood)?;
    let Err(error) = transport(smtp)?.send(mail).await else { return Ok(()) };
    let cause = line(&error.to_string());
    let mend = match error.status().map(u16::from) {
        Some(530 | 534 | 535) => "; check `smtp.username` and `smtp.password`",
        _ if cause.contains("certificate") => "; check `smtp.host`, or add the server's CA as `smtp.ca`",
        _ if cause.contains("STARTTLS") => "; check `smtp.port` and `smtp.tls`",
        _ => "",
    };
    let failure = anyhow!("cannot mail {to} through {}:{}: {cause}{mend}", smtp.host, smtp.port());
    Err(if error.is_permanent() { Undelivered::ForGood(failure) } else { Undelivered::ForNow(failure) })
}
