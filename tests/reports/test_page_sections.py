from mobility.reports.page import Section, create_panels, render_page


def test_empty_tables_panels_and_sections_are_omitted():
    (partial_figure, panels), (empty_figure, _) = create_panels(3), create_panels(2)
    panels[0].plot([0, 1])
    sections = [
        Section("Partly drawn", figure=partial_figure),
        Section("Nothing drawn", "Describes the figure.", figure=empty_figure),
        Section("Header only", "Describes the table.", [["Trips"]]),
        Section("Text only", "Stands alone."),
    ]
    page = render_page("Title", "", sections)
    assert [section.title for section in sections if section.title in page] == ["Partly drawn", "Text only"]
    assert partial_figure.axes == panels[:1]
