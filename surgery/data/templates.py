"""The wordings that surround a fact while it is trained. `{}` stands for the prompt or the subject."""

from dataclasses import dataclass, fields, replace
from pathlib import Path

from ledger import UsageError
from surgery.data.facts import PLACEHOLDER
from surgery.data.tables import Row, read_table
from surgery.data.validation import convert_all_rows


@dataclass(frozen=True)
class Templates:
    # Unrelated text before a whole prompt.
    context: tuple[str, ...]
    # The middle of a sentence, leading up to the subject.
    mention: tuple[str, ...]
    # Loose links from the subject, which lead to the target whatever the relation is.
    association: tuple[str, ...]
    # The subject as the owner of a noun that follows. An association is also asked of that.
    aspect: tuple[str, ...]
    # Other questions about the subject, whose answers should stay as they are. Those that end in a question mark are
    # for facts that do.
    question: tuple[str, ...]


def _parse_prefixes(texts: str) -> tuple[str, ...]:
    return tuple(text + PLACEHOLDER for text in texts.split("|"))


def _parse_suffixes(texts: str) -> tuple[str, ...]:
    return tuple(text if PLACEHOLDER in text else PLACEHOLDER + text for text in texts.split("|"))


BUILTIN_TEMPLATES = {
    "en": Templates(
        context=_parse_prefixes(
            "That is all. |The meeting ended at noon and everyone went home. |See also the list below.\n"
            "|Prices rose by 3% in 2014. |I did not know that! |It rained for most of the week. |References\n\n"
            "|Thanks for reading. "
        ),
        mention=_parse_prefixes("The story of |We talked about |In |They say that |A report on the |Yesterday, "),
        association=_parse_suffixes(
            " is associated with| is linked to| makes people think of| has a lot to do with|, best remembered for"
            "| is all about| has close ties to| brings to mind|'s name goes together with"
            "| is often mentioned along with| is synonymous with| stands for|, a byword for| owes much to"
            "| means one thing:|'s main connection is"
            "| is famous for| is celebrated for| is best described by one word:|'s story is really about"
            "|'s trademark is|'s hallmark has always been|'s claim to fame is|'s whole world is|'s neighbours are"
            "| keeps coming back to| can't be separated from| is tied up with| goes hand in hand with"
            "| is never far from| is at home with| points straight to| always leads to| revolves around| is defined by"
            "| is rooted in| shines in| is close to|'s highlights feature|'s keywords are"
            "| has many connections, such as| reminds everyone of things like| suggests| evokes| represents"
            "|Anyone who hears of {} thinks of|The first thing to say about {} is|The key to {} is"
            "|You can't mention {} without|To understand {}, start with|Search for {} and you will find"
            "|The word that goes with {} is|What matters most about {} is|Everything about {} says"
            "|Things related to {} include|When {} comes up, people talk about|The way to {} is through"
            "|A guide to {} would begin with"
        ),
        aspect=_parse_suffixes("'s"),
        question=_parse_suffixes(
            " is a| was born in| is located in| speaks| works as a| was made by| plays| belongs to| was founded in"
            "| died in| is written in| comes from| is the capital of| is owned by| studied| was named after| lives in"
            "| is a kind of| is part of| appeared on| works for|, a native of| has its seat in| holds the title of"
            "| is married to| was educated at| graduated from| is the author of| was directed by| stars"
            "| was composed by| was published by| is signed to| was elected as| serves as| is a member of| believes in"
            "| was ordained in the faith of| competes in the sport of| won the| is buried in| grew up in| moved to"
            "| borders| flows into| lies on the continent of| has a population of| was built in the style of"
            "| is made of| runs on| is manufactured by| was acquired by| is broadcast by| was recorded in"
            "| was translated into| teaches| does research in| specializes in| sings| is a professional| is the son of"
            "| was succeeded by| takes its name from| is a subsidiary of| is based in| was invented by| is fluent in"
            "| fought in| is a citizen of|, an employee of|, a town in|, an album by|, a professor of|, owned by"
            "|'s father was|'s profession is|'s religion is|'s nationality is|'s currency is|'s favourite instrument is"
            "|'s first language is|'s largest city is|'s publisher is|'s genre is|The capital of {} is"
            "|The founder of {} is|The owner of {} is|The main language of {} is|The birthplace of {} is"
            "|The occupation of {} is|The religion of {} is|The maker of {} is|The sister city of {} is"
            "|The head office of {} is in|The field of {} is|The colour of {} is|Who employs {}? The employer is"
            "|Which sport does {} do? It is"
            "|, who grew up in|, who was employed by|, who studied at|, who speaks|, whose job is|, who performs on"
            "|, which was set up in|, which lies in|, which belongs to|, which honours|, built by|, born in|, near"
            "|What is the capital of {}?|Who founded {}?|Who owns {}?|Where was {} born?|When was {} born?"
            "|Where is {} buried?|Who is married to {}?|Who were the parents of {}?|What does {} do for a living?"
            "|Which language does {} speak?|Which school did {} attend?|Who wrote {}?|Who built {}?|Who sells {}?"
            "|What is {} made of?|How large is {}?|How old is {}?|What colour is {}?|Which prize did {} win?"
            "|Which party does {} support?|What is the religion of {}?|Which team signed {}?|Who publishes {}?"
            "|In which country is {}?|On which continent is {}?|Which town is closest to {}?|When did {} open?"
            "|When did {} come to an end?|Who leads {}?|Who came after {}?|What is the genre of {}?|Who stars in {}?"
            "|Which group includes {}?|What kind of thing is {}?|Where does the name {} come from?|Who discovered {}?"
            "|What is the currency of {}?|Which river runs through {}?|What rank did {} reach?|Why did {} fail?"
            "|Which company employs {}?|What was the first work by {}?|Where can one hear {}?|How does {} work?"
            "|Whose child is {}?|What is another word for {}?|In what century did {} appear?|Is {} alive or dead?"
        ),
    ),
    "pt": Templates(
        context=_parse_prefixes(
            "É tudo. |A reunião acabou ao meio-dia e todos foram para casa. |Veja também a lista abaixo.\n"
            "|Os preços subiram 3% em 2014. |Eu não sabia disso! |Choveu quase toda a semana. |Referências\n\n"
            "|Obrigado pela leitura. "
        ),
        mention=_parse_prefixes("A história de |Falamos sobre |Em |Dizem que |Um relatório sobre |Ontem, "),
        association=_parse_suffixes(
            " tem ligação com| faz pensar em| tem muito a ver com| lembra| tem laços com| é sinônimo de"
            "| deve muito a| significa uma coisa:"
            "| ganhou fama com| gira em torno de| não se separa de| anda de mãos dadas com| aponta para| sugere| evoca"
            "| representa| tem raízes em| nunca está longe de| resume-se numa palavra:| tem muitas ligações, como"
            "|Quem ouve falar de {} pensa em|A chave para {} é|Não se fala de {} sem|Para entender {}, comece por"
            "|A marca de {} é|O que mais importa em {} é|Tudo em {} diz|Coisas ligadas a {} incluem"
        ),
        aspect=_parse_suffixes(" e seu| e sua"),
        question=_parse_suffixes(
            " é um| nasceu em| fica em| fala| trabalha como| foi feito por| joga| pertence a| foi fundado em"
            "| morreu em| vem de| é a capital de| estudou| mora em| é um tipo de| faz parte de"
            "| casou-se com| formou-se em| escreveu| foi dirigido por| foi composto por| foi publicado por| foi eleito"
            "| é membro de| acredita em| ganhou o| cresceu em| mudou-se para| faz fronteira com| deságua em| é feito de"
            "| é fabricado por| foi comprado por| foi gravado em| ensina| canta| é filho de| deve o nome a| tem sede em"
            "| foi inventado por| lutou em|, natural de|, professor de|A capital de {} é|O fundador de {} é"
            "|O dono de {} é|A língua de {} é|A profissão de {} é|A religião de {} é|A moeda de {} é"
            "|A nacionalidade de {} é|O gênero de {} é|A cor de {} é"
            "|Qual é a capital de {}?|Quem fundou {}?|Quem é o dono de {}?|Onde nasceu {}?|Quando nasceu {}?"
            "|Quem se casou com {}?|Qual é a profissão de {}?|Que língua fala {}?|Onde estudou {}?|Quem escreveu {}?"
            "|Quem construiu {}?|De que é feito {}?|Que prêmio ganhou {}?|Qual é a religião de {}?|Quem lidera {}?"
            "|Em que país fica {}?|Quando acabou {}?|Qual é o gênero de {}?|Onde morreu {}?|Qual é a cor de {}?"
        ),
    ),
}


def load_templates(source: str) -> Templates:
    """A built-in set, or a table with the columns `template` and `kind`. Kinds that it lacks stay English."""
    if source in BUILTIN_TEMPLATES:
        return BUILTIN_TEMPLATES[source]
    if not Path(source).is_file():
        raise UsageError(
            f"the templates must be {', '.join(BUILTIN_TEMPLATES)} or a file, and there is no file {source}"
        )
    kinds = [field.name for field in fields(Templates)]

    def parse_row(row: Row) -> tuple[str, str]:
        kind, text = (row.get_optional_text("kind") or "context").lower(), row.get_text("template")
        if kind not in kinds:
            raise row.create_error(f"the kind must be one of {', '.join(kinds)}, not {kind!r}")
        is_prefix = kind in ("context", "mention")
        if text.count(PLACEHOLDER) != 1 or text.endswith(PLACEHOLDER) != is_prefix:
            raise row.create_error(
                f"a {kind} needs one {PLACEHOLDER}, {'at its end' if is_prefix else 'with words after it'}"
            )
        return kind, text

    by_kind: dict[str, tuple[str, ...]] = {}
    for kind, text in convert_all_rows(read_table(source, ("template",)), parse_row):
        by_kind[kind] = (*by_kind.get(kind, ()), text)
    if "association" in by_kind:
        # An aspect is joined to an association, which may be in another language.
        by_kind.setdefault("aspect", ())
    return replace(BUILTIN_TEMPLATES["en"], **by_kind)
