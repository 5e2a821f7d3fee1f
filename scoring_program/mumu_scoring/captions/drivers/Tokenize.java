import edu.stanford.nlp.ling.CoreLabel;
import edu.stanford.nlp.process.CoreLabelTokenFactory;
import edu.stanford.nlp.process.PTBTokenizer;
import java.io.BufferedReader;
import java.io.BufferedWriter;
import java.io.IOException;
import java.io.InputStreamReader;
import java.io.OutputStreamWriter;
import java.io.StringReader;
import java.io.Writer;
import java.nio.charset.StandardCharsets;
import java.util.Locale;
import java.util.StringJoiner;

/** Answers each line with its lower-cased PTB tokens. A line has its own tokenizer, which sees no other. */
public final class Tokenize {
    public static void main(String[] arguments) throws IOException {
        BufferedReader in = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
        Writer out = new BufferedWriter(new OutputStreamWriter(System.out, StandardCharsets.UTF_8));
        for (String line = in.readLine(); line != null; line = in.readLine()) {
            out.append("= ").append(tokens(line)).append('\n');
        }
        out.flush();
    }

    private static String tokens(String caption) {
        PTBTokenizer<CoreLabel> tokenizer = new PTBTokenizer<>(
            new StringReader(caption), new CoreLabelTokenFactory(), "tokenizeNLs=true,untokenizable=noneDelete");
        StringJoiner tokens = new StringJoiner(" ");
        while (tokenizer.hasNext()) {
            tokens.add(tokenizer.next().word().toLowerCase(Locale.ENGLISH));
        }
        return tokens.toString();
    }
}
