//! Slack's and Mattermost's incoming webhooks. All that others wrote goes inside code marks, where
//! it is no markup and mentions nobody.

use serde_json::{Value, json};

use super::text::{Text, fenced, line};

const MAX_LINES: usize = 8;
/// Slack splits a message at 4,000 characters, which would end the code block early.
const MAX_BODY: usize = 2800;

fn markdown(text: &Text, escape: impl Fn(&str) -> String) -> String {
    let code = |text: &str| escape(&text.replace('`', "'"));
    let fits = |body: &String| body.chars().count() <= MAX_BODY;
    let body = (1..=MAX_LINES).rev().map(|most| code(&text.body(most))).find(fits);
    let body = body.unwrap_or_else(|| code(&text.body(0)).chars().take(MAX_BODY).collect());
    let link = text.link.as_ref().map(|link| format!("{link}\n")).unwrap_or_default();
    format!("`{}`\n{link}{}", code(&line(&text.title)), fenced(&body))
}

pub fn slack(text: &Text) -> Value {
    let escape = |text: &str| text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
    json!({ "text": markdown(text, escape), "unfurl_links": false })
}

pub fn mattermost(text: &Text) -> Value {
    // It shows entities in code as they are, yet rewrites Slack's `<!channel>` and `<url|text>` there.
    json!({ "text": markdown(text, |text| text.replace('<', "<\u{200b}")) })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tests_words_stay_inside_the_code_block_and_the_limit() {
        let mut text = Text { title: "a`\n@all".into(), ..Text::default() };
        text.list("Failed tests:", vec![format!("``` <!channel> {}", "&".repeat(200)); 50], 70);
        for message in [slack(&text), mattermost(&text)] {
            let message = message["text"].as_str().unwrap();
            assert!(
                message.starts_with("`a' @all`\n```\nFailed tests:\n  ''' ") && message.ends_with(" more\n```"),
                "{message}"
            );
            assert_eq!(message.matches('`').count(), 8);
            assert!(!message.contains("<!") && message.chars().count() < 4000, "{message}");
        }
    }
}
