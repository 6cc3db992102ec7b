"""Results as a terminal table, HTML, Markdown and JUnit XML, and the comparison of two runs."""
