//! A chat template gives the text that it gives in transformers, or an error.

use std::fs;

use chrono::Local;
use kiln_llama::{Source, Text};
use serde_json::json;

use crate::{refused, tiny::Tiny};

/// The chat in which the user says `prompt`.
fn chat(tiny: &Tiny, prompt: &str) -> String {
    let source = Source::open(tiny.name()).unwrap();
    Text::read(&source).unwrap().chats(&source, &[prompt]).unwrap().unwrap().remove(0)
}

fn with_template(template: &str) -> Tiny {
    let tiny = Tiny::new(json!({}));
    fs::write(tiny.path("chat_template.jinja"), template).unwrap();
    tiny
}

#[test]
fn a_templates_line_ends_do_not_matter_and_the_users_are_kept() {
    let template = "{% for m in messages %}\n<{{ m.role }}>\n{{ m.content + '\n' }}\n  {% endfor %}\nend\n";
    let (prompt, expected) = ("a\r\n{{ b }}\r", "<user>\na\r\n{{ b }}\r\n\nend");
    for line_end in ["\n", "\r\n", "\r"] {
        let template = template.replace('\n', line_end);
        assert_eq!(chat(&with_template(&template), prompt), expected);
        assert_eq!(chat(&with_template(&format!("\u{feff}{template}")), prompt), expected);
        let named = json!([{ "name": "rag", "template": "" }, { "name": "default", "template": template }]);
        for setting in [json!(template), named] {
            let tiny = Tiny::new(json!({}));
            tiny.write("tokenizer_config.json", &json!({ "chat_template": setting }));
            assert_eq!(chat(&tiny, prompt), expected);
        }
    }
}

#[test]
fn strftime_now_gives_the_local_date() {
    let today = || Local::now().format("%d %b %Y, 100%%z").to_string();
    let (before, got) = (today(), chat(&with_template("{{ strftime_now('%d %b %Y%z, 100%%z') }}"), ""));
    assert!(got == before || got == today(), "{got}");
}

#[test]
fn a_generation_block_gives_its_body() {
    let template = "{% for m in messages %}a {%- generation -%} {{ loop.index }}{% set x = 1 %}{{ m.content }}\
        {% endgeneration %}\n{{ x }}{% endfor %}{{ '{% generation %}' }}";
    assert_eq!(chat(&with_template(template), "b"), "a1b{% generation %}");
}

#[test]
fn values_are_tested_and_printed_as_in_python() {
    let cases = [
        ("{{ messages | tojson }}", r#"[{"role": "user", "content": "é<'>\n"}]"#),
        ("{{ {'b': [1], 'a': 'é'} | tojson(indent=1) }}", "{\n \"b\": [\n  1\n ],\n \"a\": \"é\"\n}"),
        (
            "{{ {'b': 1, 'a': 'é'} | tojson(sort_keys=true, ensure_ascii=true) }}",
            r#"{"a": "\u00e9", "b": 1}"#,
        ),
        ("{{ messages }}", r#"[{'role': 'user', 'content': "é<'>\n"}]"#),
        ("{{ [none, true, 'a'] | string }}", "[None, True, 'a']"),
        ("{{ messages[0].content[messages[0].content.find('<'):] }}", "<'>\n"),
        ("{{ ''.isspace() }} {{ ' '.isspace() }}", "False True"),
        ("{{ tools is none }} {{ tools is iterable }} {{ 'a' is sequence }}", "True False True"),
    ];
    for (template, expected) in cases {
        assert_eq!(chat(&with_template(template), "é<'>\n"), expected, "{template}");
    }
}

#[test]
fn a_template_that_passes_a_limit_is_stopped() {
    let repeated = |body: &str| format!("{{% for i in range(99999) %}}{body}{{% endfor %}}");
    let cases = [
        (repeated(&repeated("")), "limit of 1000000 steps"),
        (repeated("{{ 't1 ' * 100 }}"), "limit of 1048576 bytes"),
        (
            format!("{{% set n = namespace(s='ab') %}}{}", repeated("{% set n.s = n.s ~ n.s %}")),
            "limit of memory",
        ),
        ("{% set n = namespace() %}{% set n.n = n %}{{ n ~ '' }}".into(), "limit of memory"),
        ("{% set n = namespace() %}{% set n.n = n %}{{ n | tojson }}".into(), "nested deeper"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}".into(), "recursion limit"),
        ("t1 ".repeat(100_000), "limit of 262144 bytes"),
    ];
    for (template, words) in cases {
        refused(&mut with_template(&template).program(&[]), &["chat template", words]);
    }
}

#[test]
fn the_limit_of_output_does_not_count_the_prompt() {
    let prompt = "a".repeat(2 << 20);
    assert!(chat(&with_template("{{ messages[0].content }}"), &prompt) == prompt);
}

#[test]
fn a_template_that_cannot_be_used_is_not_passed_over() {
    let cases = [
        (json!({ "chat_template": [{ "name": "rag", "template": "t1" }] }), "no template named `default`"),
        (json!({ "chat_template": 1 }), "`chat_template` is not a string"),
        (json!({ "chat_template": "{% generation %}t1" }), "syntax error"),
        (json!({ "chat_template": "{{ strftime_now('%Q') }}" }), "the format `%Q`"),
        (json!({ "chat_template": "t1", "sanitize_control_tokens": true }), "`sanitize_control_tokens`"),
    ];
    let tiny = Tiny::new(json!({}));
    for (settings, words) in cases {
        tiny.write("tokenizer_config.json", &settings);
        refused(&mut tiny.program(&[]), &[words, "--raw"]);
    }
}
