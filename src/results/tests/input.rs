use super::*;
use crate::results::MAX_FILE_BYTES;

#[test]
fn encodings() {
    let file = |label: &str| {
        format!("<?xml version='1.0' encoding='{label}'?>\r\n<testsuite><testcase name='é'/></testsuite>")
    };
    let wide = |text: String, order: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(order).collect();
    let files: [Vec<u8>; 5] = [
        format!("\u{feff}{}", file("utf-8")).into_bytes(),
        file("utf-16").into_bytes(),
        file("ISO-8859-1").chars().map(|c| c as u8).collect(),
        wide(format!("\u{feff}{}", file("utf-16")), u16::to_le_bytes),
        wide(file("utf-16"), u16::to_be_bytes),
    ];
    for bytes in files {
        assert_eq!(names(&parse(&bytes).unwrap()), [("", "é")]);
    }
}

#[test]
fn control_characters_are_dropped() {
    let report = read(
        "<testsuite><testcase><failure message='\x1b[31mred&#27;[0m&#0; &lt;&#xD83D;'>a\r\n\0b</failure></testcase></testsuite>",
    );
    assert_eq!(report.tests[0].message, "red <\u{fffd}");
    assert_eq!(report.tests[0].details, "a\nb");
}

#[test]
fn refusals_give_the_line_and_cause() {
    assert_eq!(
        refusal("<test-run/>"),
        "line 1: this is NUnit's own XML, not JUnit XML, TRX or TAP; run `dotnet test --logger trx`"
    );
    for (file, start) in [
        (" \n", "line 1: the file is empty"),
        ("hello\nok  \tpkg\t0.1s\n", "line 1: this is plain text"),
        ("{\"tests\": []}", "line 1: this is JSON"),
        ("\n<coverage/>", "line 2: this is a coverage report"),
        ("<TestRun><FailedTests/></TestRun>", "line 1: this is a <TestRun> of another kind"),
        ("<?xml version='1.0'?>", "line 1: the file is cut short"),
        ("<testsuite>\n<testcase/>\n", "line 3: the file is cut short"),
        ("<testsuite>\n<testcase name='", "line 2: the file is cut short"),
        ("<testsuite>\n<testcase></testsuite>", "line 2: ill-formed XML"),
        ("<testsuite>&nbsp;</testsuite>", "line 1: ill-formed XML: unknown reference `&nbsp;`"),
        ("<testsuite a='<'/>", "line 1: ill-formed XML"),
        ("<testsuite a='1' a='2'/>", "line 1: ill-formed XML"),
        ("<testsuite/>\n<testsuite/>", "line 2: content outside the root"),
        ("banner\n<testsuite>\n1..1\nok 1\n", "line 2: content outside the root"),
        ("<!DOCTYPE t [<!ENTITY a 'b'>]><testsuite/>", "line 1: the file declares entities"),
    ] {
        assert!(refusal(file).starts_with(start), "{file:?}: {}", refusal(file));
    }
}

#[test]
fn limits_are_enforced() {
    assert!(refusal(&"<testsuite>".repeat(129)).contains("more than 128 deep"));
    let attributes: String = (0..257).map(|n| format!(" a{n}=''")).collect();
    assert!(refusal(&format!("<testsuite{attributes}/>")).contains("more than 256 attributes"));
    let large = parse(&vec![0; MAX_FILE_BYTES as usize + 1]).unwrap_err();
    assert!(large.to_string().contains("over 256 MiB"));
}
