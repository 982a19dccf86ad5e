from config.generator.files import CONFIG, generated

for name, text in generated().items():
    (CONFIG / name).write_text(text, encoding="utf-8")
    print((CONFIG / name).resolve())
