"""Records that say how good their answers are: pairs, verdicts, rankings and labels.

`preference.py`, `judged.py` and `ranked.py` are formats. `rows.py` gives a score to a row of any other format, and
`ratings.py` leaves out a row that is rated as bad under `sft`. All of them build their chat with `answers.py`.
"""
