"""Function words that never name a topic. Those that are also English content words, such as "war", are omitted."""

_STOP_WORDS_BY_LANGUAGE = {
    "English": """
        about after again all also am an and any are aren't as at be because been before being both but by can can't
        cannot could couldn't did didn't do does doesn't don't each for from had has hasn't have haven't he her here him
        his how i'd i'll i'm i've if in into is isn't it it's its just me more most much must my no nor not of off on
        only or other our out over she should so some such than that that's the their them then there there's these they
        they're this those to too up us very was wasn't we we're we've were what when where which while who why will
        with won't would you you're your
    """,
    "Dutch": "aan als bij dat deze dit een en het hij ik je maar mijn naar niet nog om ook te uit voor wij zijn",
    "French": """
        au aux avec c'est ce ces cette dans de des du elle est et il ils j'ai je la le les leur mais mes mon ne nous ont
        ou pas que qui sa se ses sont sur un une votre vos vous été être
    """,
    "German": """
        aber auch auf aus bei bin das dass dem der ein eine einem einen einer er es für habe haben ich ihr im ist kann
        mein meine mich mir mit nach nicht noch oder sich sie sind und vom von wie wir wird wurde zu zum zur
    """,
    "Italian": "alla anche che da dei del della di gli ho lo ma mi mia mio nel nella più questo si sono una uno",
    "Portuguese": "ao das em ele ela eu foi mas meu minha na não por seu sua um uma",
    "Russian": """
        бы был была было вы да для до его если же за из или как меня мне мы на не но он она они от по то что это
    """,  # noqa: RUF001
    "Spanish": "al como el ella esta este está fue ha las los muy más para pero su sus yo",
    "Turkish": "ama bir bu daha gibi ile için ve çok",
    "Arabic and Persian": "أن إلى التي الذي على عن في ما مع من هذا هذه از است این با برای به در را که",
    "Hindi": "और का की के को ने पर में यह से है हैं",
}

STOP_WORDS = sorted({word for words in _STOP_WORDS_BY_LANGUAGE.values() for word in words.split()})
