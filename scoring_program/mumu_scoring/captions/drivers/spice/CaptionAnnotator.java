package edu.anu.spice;

import edu.stanford.nlp.ling.CoreAnnotations;
import edu.stanford.nlp.ling.CoreLabel;
import edu.stanford.nlp.ling.IndexedWord;
import edu.stanford.nlp.parser.common.ParserUtils;
import edu.stanford.nlp.parser.lexparser.Debinarizer;
import edu.stanford.nlp.parser.lexparser.LexicalizedParser;
import edu.stanford.nlp.parser.lexparser.Lexicon;
import edu.stanford.nlp.parser.lexparser.Options;
import edu.stanford.nlp.pipeline.Annotation;
import edu.stanford.nlp.pipeline.MorphaAnnotator;
import edu.stanford.nlp.pipeline.ParserAnnotatorUtils;
import edu.stanford.nlp.pipeline.StanfordCoreNLP;
import edu.stanford.nlp.semgraph.SemanticGraph;
import edu.stanford.nlp.semgraph.SemanticGraphCoreAnnotations.CollapsedCCProcessedDependenciesAnnotation;
import edu.stanford.nlp.trees.GrammaticalStructure.Extras;
import edu.stanford.nlp.trees.GrammaticalStructureFactory;
import edu.stanford.nlp.trees.Tree;
import edu.stanford.nlp.trees.TypedDependency;
import edu.stanford.nlp.util.CoreMap;
import edu.stanford.nlp.util.Filters;
import java.util.ArrayList;
import java.util.Collection;
import java.util.List;
import java.util.Properties;
import java.util.concurrent.Semaphore;

/**
 * The annotations that SPICE's rules read: tags, lemmas and one dependency graph for each sentence.
 * The stock pipeline also finds named entities and two more graphs, which nothing reads.
 */
final class CaptionAnnotator {
    /** Each thread keeps a chart for sentences up to this long. Longer ones take turns for memory. */
    private static final int KEPT_WORDS = 36;
    /** A second try more than doubles the cost, so a team's longer sentences get none. */
    private static final int MOST_RETRIED_TOKENS = 25;
    private static final int SHARED_MEGABYTES = (int) Math.min(Runtime.getRuntime().maxMemory() >> 22, 1024);

    private final Grammar grammar;
    private final Options options;
    private final StanfordCoreNLP splitter;
    private final GrammaticalStructureFactory structures;
    private final ThreadLocal<Chart> keptChart;
    private final Semaphore megabytes = new Semaphore(SHARED_MEGABYTES, true);

    CaptionAnnotator() {
        LexicalizedParser model = LexicalizedParser.loadModel();
        model.setOptionFlags(model.defaultCoreNLPFlags());
        model.getTLPParams().setGenerateOriginalDependencies(false);
        grammar = new Grammar(model);
        options = model.getOp();
        keptChart = ThreadLocal.withInitial(() -> new Chart(grammar, false));
        structures = model.getTLPParams().treebankLanguagePack()
            .grammaticalStructureFactory(Filters.acceptFilter(), model.getTLPParams().typedDependencyHeadFinder());
        Properties properties = new Properties();
        properties.setProperty("annotators", "tokenize,ssplit");
        splitter = new StanfordCoreNLP(properties);
    }

    /** One for each core, as far as their charts fit into a third of the heap. */
    int affordableThreads() {
        long charts = Runtime.getRuntime().maxMemory() / 3 / Chart.bytesFor(KEPT_WORDS, grammar);
        return (int) Math.max(1, Math.min(Runtime.getRuntime().availableProcessors(), charts));
    }

    Annotation annotate(String caption, boolean isCandidate) {
        Annotation annotation = new Annotation(caption);
        splitter.annotate(annotation);
        for (CoreMap sentence : annotation.get(CoreAnnotations.SentencesAnnotation.class)) {
            Tree tree = parse(sentence.get(CoreAnnotations.TokensAnnotation.class), isCandidate);
            ParserAnnotatorUtils.fillInParseAnnotations(false, false, null, sentence, List.of(tree), Extras.NONE);
            sentence.set(
                CollapsedCCProcessedDependenciesAnnotation.class,
                new BoundedGraph(structures.newGrammaticalStructure(tree).typedDependenciesCCprocessed(Extras.NONE)));
        }
        new MorphaAnnotator(false).annotate(annotation);
        return annotation;
    }

    private Tree parse(List<CoreLabel> tokens, boolean isCandidate) {
        List<CoreLabel> words = new ArrayList<>();
        for (CoreLabel token : tokens) {
            words.add(word(options.wordFunction.apply(token.word())));
        }
        words.add(word(Lexicon.BOUNDARY));
        boolean mayRetry = !isCandidate || tokens.size() <= MOST_RETRIED_TOKENS;
        Tree binarized = words.size() <= KEPT_WORDS ? keptChart.get().parse(words, mayRetry) : parseLong(words, mayRetry);
        if (binarized == null) {
            Tree flat = ParserUtils.xTree(tokens);
            tokens.forEach(token -> token.setTag("XX"));
            return flat;
        }
        Tree tree = new Debinarizer(options.forceCNF).transformTree(binarized);
        tree = options.tlpParams.subcategoryStripper().transformTree(tree);
        List<Tree> leaves = tree.getLeaves();
        for (int i = 0; i < tokens.size(); i++) {
            leaves.get(i).setLabel(tokens.get(i));
        }
        return tree;
    }

    private Tree parseLong(List<CoreLabel> words, boolean mayRetry) {
        long wanted = Chart.bytesFor(words.size(), grammar) >> 20;
        int needed = (int) Math.min(wanted, SHARED_MEGABYTES);
        megabytes.acquireUninterruptibly(needed);
        try {
            return new Chart(grammar, wanted > needed).parse(words, mayRetry);
        } finally {
            megabytes.release(needed);
        }
    }

    private static CoreLabel word(String text) {
        CoreLabel label = new CoreLabel();
        label.setWord(text);
        label.setValue(text);
        return label;
    }

    /** The search for a pronoun's noun never ends in a graph with a cycle. Steps bound it, so time does not. */
    @SuppressWarnings("serial")
    private static final class BoundedGraph extends SemanticGraph {
        private static final int MOST_STEPS = 100_000;
        private int steps;

        BoundedGraph(Collection<TypedDependency> dependencies) {
            super(dependencies);
        }

        @Override
        public List<IndexedWord> getChildList(IndexedWord word) {
            if (++steps > MOST_STEPS) {
                throw new IllegalStateException("endless search");
            }
            return super.getChildList(word);
        }
    }
}
