//! A notice in words, for people.

use crate::progress::plain;

const MAX_LINE: usize = 300;

#[derive(Debug, Default)]
pub struct Text {
    pub title: String,
    pub link: Option<String>,
    pub paragraphs: Vec<Paragraph>,
}

/// A heading, and the indented lines under it.
#[derive(Debug)]
pub struct Paragraph {
    pub heading: String,
    pub lines: Vec<String>,
    /// How many there are, of which `lines` may be only the first.
    pub total: usize,
}

/// Others' text, as one line of bounded length.
pub fn line(text: &str) -> String {
    let text = plain(&text.replace(['\r', '\n', '\t'], " "));
    match text.char_indices().nth(MAX_LINE) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text,
    }
}

/// In Markdown's code marks, where it is no markup and mentions nobody.
pub fn fenced(text: &str) -> String {
    format!("```\n{}\n```", text.replace('`', "'"))
}

impl Text {
    pub fn say(&mut self, heading: impl Into<String>) {
        self.say_with(heading, []);
    }

    pub fn say_with(&mut self, heading: impl Into<String>, lines: impl IntoIterator<Item = String>) {
        let lines: Vec<_> = lines.into_iter().collect();
        self.paragraphs.push(Paragraph { heading: heading.into(), total: lines.len(), lines });
    }

    /// Nothing if there are no lines.
    pub fn list(&mut self, heading: impl Into<String>, lines: impl IntoIterator<Item = String>, total: usize) {
        let lines: Vec<_> = lines.into_iter().collect();
        if !lines.is_empty() {
            self.paragraphs.push(Paragraph { heading: heading.into(), total: total.max(lines.len()), lines });
        }
    }

    /// The paragraphs, each with at most `most` lines.
    pub fn body(&self, most: usize) -> String {
        let paragraph = |Paragraph { heading, lines, total }: &Paragraph| {
            let shown = &lines[..lines.len().min(most)];
            let more = (*total > shown.len()).then(|| format!("and {} more", total - shown.len()));
            let indented = shown.iter().chain(&more).map(|text| format!("  {}", line(text)));
            [line(heading)].into_iter().chain(indented).collect::<Vec<_>>().join("\n")
        };
        self.paragraphs.iter().map(paragraph).collect::<Vec<_>>().join("\n\n")
    }
}
